//! The [`Serializer`] trait and the built-in serializers.

use bytes::Bytes;

use crate::BoxError;

/// Turns a payload into bytes. Any `Fn(T) -> Result<Bytes, BoxError>` is a serializer.
pub trait Serializer<T>: Send + Sync + 'static {
    /// An error fails the `send`, with nothing queued.
    fn serialize(&self, payload: T) -> Result<Bytes, BoxError>;
}

/// Sends bytes as they are.
#[derive(Clone, Copy, Debug)]
pub struct Raw;

/// Sends a `String` as UTF-8.
#[derive(Clone, Copy, Debug)]
pub struct Text;

/// Sends anything that serde can serialize, as JSON.
#[derive(Clone, Copy, Debug)]
pub struct Json;

/// Sends a prost message.
#[derive(Clone, Copy, Debug)]
pub struct Protobuf;

impl Serializer<Bytes> for Raw {
    fn serialize(&self, payload: Bytes) -> Result<Bytes, BoxError> {
        Ok(payload)
    }
}

impl Serializer<String> for Text {
    fn serialize(&self, payload: String) -> Result<Bytes, BoxError> {
        Ok(payload.into())
    }
}

impl<T: serde::Serialize> Serializer<T> for Json {
    fn serialize(&self, payload: T) -> Result<Bytes, BoxError> {
        Ok(serde_json::to_vec(&payload)?.into())
    }
}

impl<T: prost::Message> Serializer<T> for Protobuf {
    fn serialize(&self, payload: T) -> Result<Bytes, BoxError> {
        Ok(payload.encode_to_vec().into())
    }
}

impl<T, F: Fn(T) -> Result<Bytes, BoxError> + Send + Sync + 'static> Serializer<T> for F {
    fn serialize(&self, payload: T) -> Result<Bytes, BoxError> {
        self(payload)
    }
}
