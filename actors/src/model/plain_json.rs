//! Reads a `Value` from untrusted input.
//!
//! `Value` itself takes one key as an order to parse the string under it as JSON, with a fresh limit on
//! depth. Strings within strings then nest deep enough to overflow the stack.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

const ORDER_TO_PARSE: &str = "$serde_json::private::RawValue";

/// That key loses its dollar, so that no later reader obeys it either.
pub struct PlainJson(pub Value);

impl PlainJson {
    pub fn field<'de, D: Deserializer<'de>>(from: D) -> Result<Value, D::Error> {
        from.deserialize_any(Plain)
    }

    pub fn optional_field<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Box<Value>>, D::Error> {
        Ok(Some(Self::field(from)?).filter(|value| !value.is_null()).map(Box::new))
    }
}

impl<'de> Deserialize<'de> for PlainJson {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::field(from).map(Self)
    }
}

struct Plain;

macro_rules! scalars {
    ($($visit:ident $kind:ty),*) => {$(
        fn $visit<E>(self, scalar: $kind) -> Result<Value, E> {
            Ok(scalar.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Plain {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value that JSON can hold")
    }

    scalars!(visit_bool bool, visit_i64 i64, visit_u64 u64, visit_f64 f64, visit_str &str, visit_string String);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(PlainJson(item)) = from.next_element()? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        let mut entries = Map::new();
        while let Some((mut key, PlainJson(value))) = from.next_entry::<String, _>()? {
            if key == ORDER_TO_PARSE {
                key.remove(0);
            }
            entries.insert(key, value);
        }
        Ok(Value::Object(entries))
    }
}
