//! A gRPC codec for the streams that carry events.
//!
//! tonic's prost codec reads and writes its buffers a byte at a time, and grows them as it goes. This codec sizes a
//! message's buffer once. It also lets a message on the hot path implement [`Encode`] or [`Decode`] by hand.

use std::marker::PhantomData;

use bytes::{Buf, BufMut, Bytes};
use prost::{DecodeError, Message, encoding::decode_varint};
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};

pub trait Encode {
    fn size(&self) -> usize;
    fn write(&self, buffer: &mut impl BufMut);
}

pub trait Decode: Sized {
    fn read(bytes: Bytes) -> Result<Self, DecodeError>;
}

impl<T: Message> Encode for T {
    fn size(&self) -> usize {
        self.encoded_len()
    }

    fn write(&self, buffer: &mut impl BufMut) {
        self.encode_raw(buffer);
    }
}

impl<T: Message + Default> Decode for T {
    fn read(bytes: Bytes) -> Result<Self, DecodeError> {
        Self::decode(bytes)
    }
}

pub struct Codec<Out, In>(PhantomData<fn(Out) -> In>);

impl<Out, In> Default for Codec<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out: Encode + Send + 'static, In: Decode + Send + 'static> tonic::codec::Codec
    for Codec<Out, In>
{
    type Encode = Out;
    type Decode = In;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Out: Encode, In> Encoder for Codec<Out, In> {
    type Item = Out;
    type Error = Status;

    fn encode(&mut self, message: Out, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.reserve(message.size());
        message.write(buffer);
        Ok(())
    }
}

impl<Out, In: Decode> Decoder for Codec<Out, In> {
    type Item = In;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<In>, Status> {
        let message = In::read(buffer.copy_to_bytes(buffer.remaining()));
        message.map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}

/// A field's value, of the two wire types that the protocol uses.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Takes the next field off a message, and returns its number and value. Returns `None` if the field is malformed or
/// of another wire type. The caller then leaves it to prost.
#[inline(always)]
pub fn field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Value<'a>)> {
    let (key, number) = (varint(rest)?, varint(rest)?);
    let value = match key & 7 {
        0 => Value::Number(number),
        2 => Value::Bytes(rest.split_off(..usize::try_from(number).ok()?)?),
        _ => return None,
    };
    Some((key >> 3, value))
}

#[inline(always)]
fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for (at, &byte) in rest.iter().enumerate().take(9) {
        value |= u64::from(byte & 0x7f) << (7 * at);
        if byte < 0x80 {
            *rest = &rest[at + 1..];
            return Some(value);
        }
    }
    // A tenth byte can overflow, which prost checks. It gets a copy, so that `rest` can stay in registers.
    let mut copy = *rest;
    decode_varint(&mut copy).ok().inspect(|_| *rest = copy)
}
