//! Closing the streams that a crash left open.

use std::fs::{self, File};
use std::io::{self, Write};

use jiff::Timestamp;
use veda_handoff::HmacKey;

use crate::Layout;
use crate::chain::{CLOSED, Closing, Entry, timestamp};
use crate::layout::open_for_append;
use crate::verify::{StreamState, walk};

/// Cuts the torn tail off each open stream that no process holds, and closes it. A stream that does
/// not verify is left exactly as it is, for `verify_stream` to report. Returns the streams closed.
pub fn recover(layout: &Layout, key: &HmacKey) -> io::Result<Vec<String>> {
    let mut closed = Vec::new();
    for stream in layout.open_streams()? {
        let Ok(marker) = File::open(layout.marker(&stream)) else { continue };
        if marker.try_lock().is_ok()
            && layout.marker(&stream).exists()
            && close_abandoned(layout, key, &stream)?
        {
            fs::remove_file(layout.marker(&stream))?;
            closed.push(stream);
        }
    }
    Ok(closed)
}

fn close_abandoned(layout: &Layout, key: &HmacKey, stream: &str) -> io::Result<bool> {
    let mut walked = walk(layout, stream, key, &mut |_, _| Ok(()))?;
    let path = layout.spans(stream);
    match walked.report.state {
        StreamState::Closed => Ok(true),
        StreamState::Tampered(_) | StreamState::Unreadable { .. } => Ok(false),
        // Not even the opening record was written.
        StreamState::Open { .. } if walked.report.records == 0 => {
            path.parent().filter(|folder| folder.exists()).map_or(Ok(()), fs::remove_dir_all).map(|()| true)
        }
        StreamState::Open { torn_bytes } => {
            let closing = Closing { records: walked.report.records, torn_bytes: Some(torn_bytes) };
            let mut line = Vec::new();
            walked.chain.extend(
                &mut line,
                &Entry::housekeeping(CLOSED, stream, &timestamp(Timestamp::now()), closing),
            )?;
            let mut file = open_for_append(&path)?;
            file.set_len(walked.whole_bytes)?;
            file.write_all(&line)?;
            file.sync_data().map(|()| true)
        }
    }
}
