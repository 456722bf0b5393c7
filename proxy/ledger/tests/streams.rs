#![cfg(test)]

use std::fs;
use std::sync::Arc;

use serde_json::{Value, json};
use veda_handoff::{HmacKey, Sealer};
use veda_ledger::{
    Durability, Entry, Layout, Ledger, Status, StreamState, recover, verify_spans, verify_stream,
};

struct Fixture {
    home: tempfile::TempDir,
    layout: Layout,
    key: HmacKey,
    ledger: Arc<Ledger>,
    stream: String,
}

impl Fixture {
    /// Commits `count` records at once.
    async fn with_records(count: usize) -> Self {
        let home = tempfile::tempdir().unwrap();
        let (layout, key) = (Layout::new(home.path()), HmacKey::new(b"test"));
        let public_key = Sealer::new(&[7; 32], key.clone()).unwrap().public_key().to_pem().unwrap();
        let ledger = Arc::new(Ledger::open(layout.clone(), key.clone(), public_key).unwrap());
        let mut tasks = tokio::task::JoinSet::new();
        for index in 0..count {
            let ledger = Arc::clone(&ledger);
            let metadata = json!({ "index": index, "text": "é\n\"" });
            let entry = Entry {
                agent: "a",
                run: "r",
                call: None,
                event: "E",
                status: Status::Success,
                time: "t",
                metadata,
            };
            let durability = if index % 2 == 0 { Durability::Synced } else { Durability::Written };
            tasks.spawn(async move {
                ledger.append(&entry, None::<&()>).unwrap().commit(durability).await.unwrap()
            });
        }
        tasks.join_all().await;
        Self { stream: ledger.streams().remove(0), home, layout, key, ledger }
    }

    fn bytes(&self) -> Vec<u8> {
        fs::read(self.layout.spans(&self.stream)).unwrap()
    }

    fn state_with(&self, bytes: &[u8]) -> StreamState {
        fs::write(self.layout.spans(&self.stream), bytes).unwrap();
        verify_stream(&self.layout, &self.stream, &self.key, |_, _| Ok(())).unwrap().state
    }

    /// A marker that no process holds, as a crash leaves.
    fn abandon(&self) {
        let marker = self.home.path().join("open-streams").join(&self.stream);
        let _ = fs::remove_file(&marker);
        fs::write(marker, "").unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_commits_make_one_chain_that_other_implementations_can_check() {
    let fixture = Fixture::with_records(500).await;
    let spans: Vec<Value> =
        serde_json::Deserializer::from_slice(&fixture.bytes()).into_iter().flatten().collect();
    assert_eq!(spans.len(), 501, "a committed record is in the file before the ledger closes");
    assert_eq!(verify_spans(&spans, &fixture.key), Ok(()));
    fixture.ledger.close().unwrap();
    assert_eq!(fixture.state_with(&fixture.bytes()), StreamState::Closed);
}

#[tokio::test]
async fn a_change_to_any_byte_names_its_line() {
    let fixture = Fixture::with_records(1).await;
    for close in [false, true] {
        if close {
            fixture.ledger.close().unwrap();
        }
        let original = fixture.bytes();
        for (position, flip) in (0..original.len()).flat_map(|position| [(position, 0x01), (position, 0x20)])
        {
            let mut changed = original.clone();
            changed[position] ^= flip;
            let line = 1 + original[..position].iter().filter(|byte| **byte == b'\n').count() as u64;
            let state = fixture.state_with(&changed);
            assert!(
                matches!(&state, StreamState::Tampered(found) if found.line == line),
                "{position}: {state:?}"
            );
        }
        fixture.state_with(&original);
    }
}

#[tokio::test]
async fn removing_any_line_of_a_closed_stream_is_found() {
    let fixture = Fixture::with_records(3).await;
    fixture.ledger.close().unwrap();
    let original = fixture.bytes();
    for index in 0..5 {
        let mut lines: Vec<_> = original.split_inclusive(|byte| *byte == b'\n').collect();
        lines.remove(index);
        let state = fixture.state_with(&lines.concat());
        assert!(
            matches!(&state, StreamState::Tampered(found) if found.line == index as u64 + 1),
            "{state:?}"
        );
    }
}

#[tokio::test]
async fn recovery_keeps_every_whole_line_wherever_the_tail_tore() {
    let fixture = Fixture::with_records(2).await;
    let original = fixture.bytes();
    assert!(recover(&fixture.layout, &fixture.key).unwrap().is_empty(), "a live stream is left alone");
    let opening = original.iter().position(|byte| *byte == b'\n').unwrap() + 1;
    for length in (opening..=original.len()).rev().step_by(7).chain([original.len() - 1]) {
        fixture.abandon();
        assert!(matches!(fixture.state_with(&original[..length]), StreamState::Open { .. }));
        assert_eq!(recover(&fixture.layout, &fixture.key).unwrap().len(), 1);
        let whole = original[..length].iter().rposition(|byte| *byte == b'\n').unwrap();
        assert!(fixture.bytes().starts_with(&original[..=whole]));
        assert_eq!(fixture.state_with(&fixture.bytes()), StreamState::Closed);
    }
}

#[tokio::test]
async fn recovery_does_not_touch_a_tampered_stream() {
    let fixture = Fixture::with_records(2).await;
    let mut bytes = fixture.bytes();
    bytes[500] ^= 1;
    fixture.abandon();
    fixture.state_with(&bytes);
    assert!(recover(&fixture.layout, &fixture.key).unwrap().is_empty());
    assert_eq!(fixture.bytes(), bytes);
}
