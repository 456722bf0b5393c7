//! A closed stream, compressed: Zstandard frames of one mebibyte each, which `zstd -d` reads, and then
//! a skippable frame that lists where each starts, so that any line can be reached quickly.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

pub(crate) fn write(mut plain: impl Read, out: &mut File) -> io::Result<()> {
    let (mut table, mut length) = (Vec::new(), 0);
    let (mut compressor, mut frame) = (zstd::bulk::Compressor::new(1)?, Vec::new());
    compressor.include_checksum(true)?;
    while plain.by_ref().take(FRAME_BYTES).read_to_end(&mut frame)? > 0 {
        table.push(out.stream_position()?);
        length += frame.len() as u64;
        out.write_all(&compressor.compress(&frame)?)?;
        frame.clear();
    }
    let table: Vec<u8> = table.into_iter().chain([length]).flat_map(u64::to_le_bytes).collect();
    out.write_all(&[&SKIPPABLE.to_le_bytes()[..], &(table.len() as u32).to_le_bytes(), &table].concat())
}

/// Of the plain text.
pub(crate) fn length(archive: &File) -> io::Result<u64> {
    number_from_end(archive, 1)
}

pub(crate) fn read_from(mut archive: File, offset: u64) -> io::Result<impl Read + Send> {
    // From the start nothing depends on the table, so that a verifier reads what `zstd -d` would.
    let mut skipped = offset;
    if offset >= FRAME_BYTES {
        let frames = length(&archive)?.div_ceil(FRAME_BYTES);
        let frame = (offset / FRAME_BYTES).min(frames.saturating_sub(1));
        skipped -= frame * FRAME_BYTES;
        archive.seek(SeekFrom::Start(number_from_end(&archive, 1 + frames - frame)?))?;
    }
    let mut decoder = zstd::Decoder::new(archive)?;
    io::copy(&mut decoder.by_ref().take(skipped), &mut io::sink())?;
    Ok(decoder)
}

fn number_from_end(archive: &File, place: u64) -> io::Result<u64> {
    let mut number = [0; 8];
    archive.read_exact_at(&mut number, archive.metadata()?.len().saturating_sub(place.saturating_mul(8)))?;
    Ok(u64::from_le_bytes(number))
}

const FRAME_BYTES: u64 = 1 << 20;
const SKIPPABLE: u32 = 0x184D_2A50;
