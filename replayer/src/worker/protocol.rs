//! How a session and its worker talk: a [`Setup`], and then requests and their replies, each behind its length.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rewarp_trace::codec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::budget::Meter;
use crate::device::DeviceKind;
use crate::{Error, Reached};

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub trace: std::ffi::OsString,
    pub device: Option<DeviceKind>,
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message<T> {
    Progress(Reached),
    Answer { result: Result<T, Error>, is_spent: bool, meter: Meter },
}

pub(super) fn send(mut socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let mut bytes = vec![0; 8];
    codec::encode(value, &mut bytes);
    let len = bytes.len() as u64 - 8;
    bytes[..8].copy_from_slice(&len.to_le_bytes());
    socket.write_all(&bytes)
}

pub(super) fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let (mut len, mut bytes) = ([0; 8], Vec::new());
    socket.read_exact(&mut len)?;
    socket.take(u64::from_le_bytes(len)).read_to_end(&mut bytes)?;
    codec::decode(&mut &bytes[..]).map_err(io::Error::other)
}
