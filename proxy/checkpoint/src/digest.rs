//! SHA-256, which names everything in the vault.

use std::fmt;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "const_hex::serde::no_prefix")] [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(crate) fn parse(hex: &[u8]) -> Option<Self> {
        const_hex::decode_to_array(hex).ok().map(Self)
    }

    /// Copies `content` to `out`, and returns its digest and size.
    pub(crate) fn copying(content: &mut dyn Read, out: &mut dyn Write) -> io::Result<(Self, u64)> {
        let mut tee = Tee { hasher: Sha256::new(), out };
        let size = io::copy(&mut io::BufReader::with_capacity(1 << 16, content), &mut tee)?;
        Ok((Self(tee.hasher.finalize().into()), size))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&const_hex::encode(self.0))
    }
}

struct Tee<'a> {
    hasher: Sha256,
    out: &'a mut dyn Write,
}

impl Write for Tee<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.out.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
