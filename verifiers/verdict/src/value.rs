//! Observed state, in JSON's shape.

use std::collections::BTreeMap;

use crate::Decimal;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Null,
    Bool(bool),
    Number(Decimal),
    Text(String),
    List(Vec<Value>),
    Map(BTreeMap<String, Value>),
}

impl Value {
    /// Follows a JSON Pointer.
    pub fn at(&self, pointer: &str) -> Option<&Self> {
        if pointer.is_empty() {
            return Some(self);
        }
        pointer.strip_prefix('/')?.split('/').try_fold(self, |value, token| match value {
            Self::Map(members) => members.get(&token.replace("~1", "/").replace("~0", "~")),
            Self::List(items) => items.get(token.parse::<usize>().ok()?),
            _ => None,
        })
    }

    /// Equal, where a form's `"4200"` and `"true"` stand for the number and the flag. Two texts
    /// are always compared as text.
    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Number(number), Self::Text(text)) | (Self::Text(text), Self::Number(number)) => {
                Decimal::parse(text).as_ref() == Some(number)
            }
            (Self::Bool(flag), Self::Text(text)) | (Self::Text(text), Self::Bool(flag)) => {
                *text == flag.to_string()
            }
            (Self::List(left), Self::List(right)) => {
                left.len() == right.len() && left.iter().zip(right).all(|(left, right)| left.is_same(right))
            }
            (Self::Map(left), Self::Map(right)) => left.len() == right.len() && self.includes(other),
            _ => self == other,
        }
    }

    /// Whether this map has each member of `part`, and maybe more.
    pub(crate) fn includes(&self, part: &Self) -> bool {
        match (self, part) {
            (Self::Map(whole), Self::Map(part)) => part.iter().all(|(key, wanted)| {
                whole.get(key).map_or(*wanted == Self::Null, |found| found.includes(wanted))
            }),
            _ => self.is_same(part),
        }
    }

    pub fn as_number(&self) -> Option<Decimal> {
        match self {
            Self::Number(number) => Some(number.clone()),
            Self::Text(text) => Decimal::parse(text),
            _ => None,
        }
    }
}
