//! JSON with one reading: a key that occurs twice is an error at any depth, because parsers
//! disagree on which of the two wins. Nesting stops at 128 levels.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::{Map, Value};

/// [`serde_json::Error::is_data`] holds only for a duplicate key, and for an error that [`is_too_large`].
pub fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let value = Strict { room: &Cell::new(MAX_VALUES) }.deserialize(&mut reader)?;
    reader.end().map(|()| value)
}

pub fn is_too_large(error: &serde_json::Error) -> bool {
    let message = error.to_string();
    message.starts_with(TOO_LARGE) || message.starts_with("recursion limit exceeded")
}

/// A tree takes many times the memory of its text, so its size is bounded too.
const MAX_VALUES: usize = 2_000_000;
const OBJECT_WEIGHT: usize = 10;
const TOO_LARGE: &str = "it has over 2,000,000 values, where an object counts as 10";

#[derive(Clone, Copy)]
struct Strict<'a> {
    room: &'a Cell<usize>,
}

impl Strict<'_> {
    fn take<E: Error>(self, weight: usize) -> Result<(), E> {
        self.room
            .get()
            .checked_sub(weight)
            .map(|left| self.room.set(left))
            .ok_or_else(|| E::custom(TOO_LARGE))
    }
}

impl<'de> DeserializeSeed<'de> for Strict<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.take(1)?;
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $scalar:ty),*) => {$(
        fn $method<E>(self, scalar: $scalar) -> Result<Value, E> {
            Ok(scalar.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Strict<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self)? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        self.take(OBJECT_WEIGHT - 1)?;
        let mut object = Map::new();
        while let Some(key) = access.next_key::<String>()? {
            match object.entry(key) {
                Entry::Vacant(slot) => slot.insert(access.next_value_seed(self)?),
                Entry::Occupied(slot) => {
                    return Err(A::Error::custom(format_args!("the key `{:.80}` occurs twice", slot.key())));
                }
            };
        }
        Ok(Value::Object(object))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_a_duplicate_key_however_it_is_spelled_or_nested() {
        for text in [r#"{"a":1,"a":1}"#, r#"[{"x":{"a":1,"\u0061":2}}]"#] {
            assert!(parse(text.as_bytes()).unwrap_err().is_data(), "{text}");
        }
    }

    #[test]
    fn refuses_a_tree_that_would_fill_memory() {
        let objects = |count| parse(format!("[{}0]", "{},".repeat(count)).as_bytes());
        assert!(objects(199_000).is_ok() && is_too_large(&objects(200_000).unwrap_err()));
    }

    #[test]
    fn refuses_endless_nesting() {
        assert!(parse("[".repeat(100_000).as_bytes()).unwrap_err().is_syntax());
    }
}
