//! What a trace shows of a message's fields.
//!
//! It goes by type, and a type that is not listed here is left out. Free text may hold a secret, so only
//! its length shows. A new message is therefore safe without anyone thinking of it.

use std::{
    collections::BTreeMap,
    fmt::{self, Debug, Write},
    sync::Arc,
};

use serde_json::{Value, json};

use super::Fault;
use crate::{
    container::Target,
    model::{CommitId, ContainerId, Decision, Endpoint, Exit, ImageId, Name, SessionId, SessionRecord},
    session::Change,
};

pub trait Shown {
    fn shown(&self) -> Value;
}

/// `Field(&value).shown()` is the method below if the type is [`Shown`], and that of [`Hidden`] if not.
pub struct Field<'a, T>(pub &'a T);

impl<T: Shown> Field<'_, T> {
    pub fn shown(&self) -> Option<Value> {
        Some(self.0.shown())
    }
}

pub trait Hidden {
    fn shown(&self) -> Option<Value> {
        None
    }
}

impl<T> Hidden for Field<'_, T> {}

macro_rules! shown_whole {
    ($($type:ty),*) => {$(
        impl Shown for $type {
            fn shown(&self) -> Value {
                json!(self)
            }
        }
    )*};
}

shown_whole!(bool, u16, u32, u64, usize, i32);
shown_whole!(SessionId, Name, ContainerId, ImageId, CommitId, Endpoint, Exit, Decision, Fault);

impl Shown for str {
    fn shown(&self) -> Value {
        format!("<{} bytes>", self.len()).into()
    }
}

impl Shown for String {
    fn shown(&self) -> Value {
        self.as_str().shown()
    }
}

impl<T> Shown for Vec<T> {
    fn shown(&self) -> Value {
        format!("<{} items>", self.len()).into()
    }
}

impl<K, V> Shown for BTreeMap<K, V> {
    fn shown(&self) -> Value {
        format!("<{} items>", self.len()).into()
    }
}

impl<T: Shown> Shown for Option<T> {
    fn shown(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::shown)
    }
}

impl<T: Shown + ?Sized> Shown for Arc<T> {
    fn shown(&self) -> Value {
        T::shown(self)
    }
}

impl Shown for Target {
    fn shown(&self) -> Value {
        json!({ "generation": self.generation })
    }
}

impl Shown for SessionRecord {
    fn shown(&self) -> Value {
        json!({ "id": self.id, "revision": self.revision, "phase": variant(&self.phase) })
    }
}

impl Shown for Change {
    fn shown(&self) -> Value {
        variant(self).into()
    }
}

/// A variant's name. Formatting stops there, however much the variant holds.
fn variant(value: &impl Debug) -> String {
    struct FirstPiece(String);
    impl Write for FirstPiece {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            self.0.extend(piece.chars().take_while(char::is_ascii_alphanumeric));
            Err(fmt::Error)
        }
    }
    let mut name = FirstPiece(String::new());
    let _ = write!(name, "{value:?}");
    name.0
}
