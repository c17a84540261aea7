//! NRI's framing: two ttrpc connections that share one socket. The `ttrpc` crate wants a socket for each.

use anyhow::ensure;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::{Decoder, Encoder};

/// The connection on which the runtime calls us, and the one on which we call it.
pub const PLUGIN: u32 = 1;
pub const RUNTIME: u32 = 2;

const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
/// The connection and a length.
const CHUNK_HEAD: usize = 8;
/// A length, the stream, the type and flags.
const MESSAGE_HEAD: usize = 10;
/// ttrpc's limit.
const LONGEST: usize = (4 << 20) + MESSAGE_HEAD;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    pub connection: u32,
    pub stream: u32,
    pub body: Bytes,
}

/// A message can come in several chunks, with the other connection's between them.
#[derive(Debug, Default)]
pub struct Codec {
    plugin: BytesMut,
    runtime: BytesMut,
}

/// Cuts off one piece, if it is whole. Its head has the length of the rest at `length_at`.
fn split(buffer: &mut BytesMut, head: usize, length_at: usize) -> anyhow::Result<Option<Bytes>> {
    let Some(mut length) = buffer.get(length_at..head) else {
        return Ok(None);
    };
    let length = length.get_u32() as usize;
    ensure!(length <= LONGEST, "the runtime sent a message of {length} bytes");
    if buffer.len() < head + length {
        return Ok(None);
    }
    let piece = buffer.split_to(head + length).freeze();
    // Or the room for the first list of all containers would be kept for good.
    *buffer = BytesMut::from(&buffer[..]);
    Ok(Some(piece))
}

impl Decoder for Codec {
    type Item = Frame;
    type Error = anyhow::Error;

    fn decode(&mut self, socket: &mut BytesMut) -> anyhow::Result<Option<Frame>> {
        loop {
            for (connection, buffer) in [(PLUGIN, &mut self.plugin), (RUNTIME, &mut self.runtime)] {
                if let Some(message) = split(buffer, MESSAGE_HEAD, 0)? {
                    return Ok(Some(Frame {
                        connection,
                        stream: message.slice(4..).get_u32(),
                        body: message.slice(MESSAGE_HEAD..),
                    }));
                }
            }
            let Some(chunk) = split(socket, CHUNK_HEAD, 4)? else {
                return Ok(None);
            };
            match chunk.clone().get_u32() {
                PLUGIN => self.plugin.put(chunk.slice(CHUNK_HEAD..)),
                RUNTIME => self.runtime.put(chunk.slice(CHUNK_HEAD..)),
                _ => {}
            }
        }
    }
}

impl Encoder<Frame> for Codec {
    type Error = anyhow::Error;

    fn encode(&mut self, frame: Frame, socket: &mut BytesMut) -> anyhow::Result<()> {
        socket.put_u32(frame.connection);
        socket.put_u32((MESSAGE_HEAD + frame.body.len()).try_into()?);
        socket.put_u32(frame.body.len().try_into()?);
        socket.put_u32(frame.stream);
        socket.put_u8(if frame.connection == RUNTIME { REQUEST } else { RESPONSE });
        socket.put_u8(0);
        socket.put(frame.body);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_in_two_chunks_is_read_byte_by_byte_around_another() {
        let chunk = |connection: u8, bytes: &[u8]| [&[0, 0, 0, connection, 0, 0, 0, bytes.len() as u8], bytes].concat();
        let sent = [
            chunk(1, &[0, 0, 0, 3, 0, 0, 0, 7, 1, 0, b'a']),
            chunk(2, &[0, 0, 0, 0, 0, 0, 0, 1, 2, 0]),
            chunk(1, b"bc"),
        ];
        let (mut codec, mut socket, mut frames) = (Codec::default(), BytesMut::new(), Vec::new());
        for byte in sent.concat() {
            socket.put_u8(byte);
            frames.extend(codec.decode(&mut socket).unwrap());
        }
        let frames: Vec<_> = frames
            .iter()
            .map(|it| (it.connection, it.stream, &it.body[..]))
            .collect();
        assert_eq!(frames, [(RUNTIME, 1, &b""[..]), (PLUGIN, 7, b"abc")]);
    }

    proptest::proptest! {
        #[test]
        fn no_bytes_make_it_panic(bytes in proptest::collection::vec(0..4u8, 0..200)) {
            let (mut codec, mut socket) = (Codec::default(), BytesMut::from(&bytes[..]));
            while let Ok(Some(_)) = codec.decode(&mut socket) {}
        }
    }
}
