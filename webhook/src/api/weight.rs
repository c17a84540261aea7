//! What a JSON text will take once it is parsed, found without parsing it. `[0,0,0]` takes sixteen times its length.

/// A map's first node has room for eleven entries.
const OBJECT_BYTES: usize = 700;
/// A value, its key, and the spare room of the list or map that holds them.
const VALUE_BYTES: usize = 100;

const MOST_OBJECTS: usize = 30_000;
const MOST_VALUES: usize = 200_000;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Weight {
    length: usize,
    /// Not counting the empty ones, which allocate nothing.
    objects: usize,
    /// In lists and objects.
    values: usize,
}

impl Weight {
    pub fn of(json: &[u8]) -> Self {
        let mut weight = Self {
            length: json.len(),
            ..Self::default()
        };
        let mut rest = json;
        while let [byte, after @ ..] = rest {
            rest = after;
            match byte {
                b'"' => rest = after_string(rest),
                b',' => weight.values += 1,
                b'[' if rest.first() != Some(&b']') => weight.values += 1,
                b'{' if rest.first() != Some(&b'}') => {
                    weight.objects += 1;
                    weight.values += 1;
                }
                _ => {}
            }
        }
        weight
    }

    pub fn bytes(&self) -> usize {
        self.length + self.objects * OBJECT_BYTES + self.values * VALUE_BYTES
    }

    /// Why the text is too much to hold in memory.
    pub fn excess(&self) -> Option<String> {
        let counts = [
            (self.objects, MOST_OBJECTS, "objects"),
            (self.values, MOST_VALUES, "values"),
        ];
        let (count, most, what) = counts.into_iter().find(|(count, most, _)| count > most)?;
        Some(format!(
            "the request holds {count} JSON {what}, and the limit is {most}: make it smaller"
        ))
    }
}

fn after_string(mut rest: &[u8]) -> &[u8] {
    loop {
        rest = match rest {
            [] => return rest,
            [b'"', after @ ..] => return after,
            [b'\\', _, after @ ..] | [_, after @ ..] => after,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_a_string_or_empty_is_no_object() {
        let weight = Weight::of(br#"{"a":"{\"b\":[1,2]}\\","c":{},"d":[[],{"e":1}]}"#);
        assert_eq!((weight.objects, weight.values), (2, 6));
        assert_eq!(Weight::of(br#""\"#).values, 0);
    }

    #[test]
    fn many_small_values_are_too_much_whatever_their_kind() {
        for item in ["0,", "[],", "{},", r#""","#, r#"{"\n":0},"#] {
            assert!(Weight::of(item.repeat(MOST_VALUES + 1).as_bytes()).excess().is_some());
        }
        let escaped_keys = r#"{"\n":0}"#.repeat(MOST_OBJECTS + 1);
        assert!(Weight::of(escaped_keys.as_bytes()).excess().is_some());
        let long_text = format!("\"{}\"", "0,".repeat(MOST_VALUES + 1));
        assert_eq!(Weight::of(long_text.as_bytes()).excess(), None);
    }
}
