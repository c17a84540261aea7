//! When it registers a plugin, the kubelet sends the socket's path as `:authority`, which h2 refuses (hyperium/h2#487).

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const HEADERS: u8 = 1;
/// HPACK's bit, in a value's length, for Huffman's code.
const HUFFMAN: u8 = 0x80;

/// Copies what a client sends, with letters in place of its first authority. Later requests only refer to that one.
pub(crate) async fn mend(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Result<()> {
    let (mut preface, mut head) = ([0; 24], [0; 9]);
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    while head[3] != HEADERS {
        from.read_exact(&mut head).await?;
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        from.read_exact(&mut payload).await?;
        if head[3] == HEADERS {
            overwrite(&mut payload);
        }
        to.write_all(&[&head[..], &payload].concat()).await?;
    }
    tokio::io::copy(&mut from, &mut to).await?;
    Ok(())
}

/// Go's gRPC starts with POST, http, the path and the authority.
fn overwrite(fields: &mut [u8]) {
    if let [0x83, 0x86, _, path_length, rest @ ..] = fields
        && let Some([0x41, length, value @ ..]) = rest.get_mut(usize::from(*path_length & !HUFFMAN)..)
    {
        *length &= !HUFFMAN;
        value.iter_mut().take(usize::from(*length)).for_each(|it| *it = b'x');
    }
}
