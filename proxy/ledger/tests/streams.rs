#![cfg(test)]

use std::fs;
use std::sync::Arc;

use serde_json::{Value, json};
use veda_handoff::{HmacKey, Sealer};
use veda_ledger::{
    Audit, Durability, Entry, Keyring, Kind, Layout, Ledger, Status, StreamState, Upkeep, verify_spans,
};

struct Fixture {
    home: tempfile::TempDir,
    layout: Layout,
    sealer: Arc<Sealer>,
    ledger: Arc<Ledger>,
    stream: String,
}

impl Fixture {
    /// Commits `count` records at once.
    async fn with_records(count: usize) -> Self {
        let home = tempfile::tempdir().unwrap();
        let (layout, sealer) =
            (Layout::new(home.path()), Arc::new(Sealer::new(&[7; 32], HmacKey::new(b"test")).unwrap()));
        let ledger = Arc::new(Ledger::open(layout.clone(), Arc::clone(&sealer)).unwrap());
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
        Self { stream: ledger.streams().remove(0), home, layout, sealer, ledger }
    }

    fn keyring(&self, has_secret: bool) -> Keyring {
        let hmac = Vec::from_iter(has_secret.then(|| self.sealer.hmac_key().clone()));
        Keyring { hmac, public: vec![self.sealer.public_key().clone()] }
    }

    fn state(&self, has_secret: bool) -> StreamState {
        let audit = Audit {
            layout: &self.layout,
            keyring: self.keyring(has_secret),
            notes: Vec::new(),
            progress: &|_| {},
        };
        audit.run().unwrap().remove(0).state
    }

    fn upkeep<T>(&self, work: impl FnOnce(&Upkeep<'_>) -> std::io::Result<T>) -> T {
        let keyring = &self.keyring(true);
        work(&Upkeep { layout: &self.layout, sealer: &self.sealer, keyring, witnessed: &|_| Ok(None) })
            .unwrap()
    }

    fn bytes(&self) -> Vec<u8> {
        fs::read(self.layout.spans(&self.stream)).unwrap()
    }

    fn state_with(&self, bytes: &[u8]) -> StreamState {
        fs::write(self.layout.spans(&self.stream), bytes).unwrap();
        self.state(true)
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
    assert_eq!(verify_spans(&spans, fixture.sealer.hmac_key()), Ok(()));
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
            // Without the secret, a change to a link may be blamed on either of the lines that it joins.
            let state = fixture.state(false);
            let is_named = matches!(&state, StreamState::Tampered(found) if found.line.abs_diff(line) <= 1);
            assert!(
                is_named || !close || matches!(state, StreamState::Unreadable { .. }),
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
    assert!(fixture.upkeep(|upkeep| upkeep.recover()).is_empty(), "a live stream is left alone");
    let opening = original.iter().position(|byte| *byte == b'\n').unwrap() + 1;
    for length in (opening..=original.len()).rev().step_by(7).chain([original.len() - 1]) {
        fixture.abandon();
        let _ = fs::remove_dir_all(fixture.home.path().join("heads"));
        assert!(matches!(fixture.state_with(&original[..length]), StreamState::Open { .. }));
        assert_eq!(fixture.upkeep(|upkeep| upkeep.recover()).len(), 1);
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
    assert!(fixture.upkeep(|upkeep| upkeep.recover()).is_empty());
    assert_eq!(fixture.bytes(), bytes);
}

#[tokio::test]
async fn a_tail_cut_from_an_open_stream_is_found_and_never_mended() {
    let fixture = Fixture::with_records(3).await;
    assert_eq!(fixture.ledger.sign_heads().len(), 1);
    fixture.abandon();
    let bytes = fixture.bytes();
    let state = fixture
        .state_with(&bytes.split_inclusive(|byte| *byte == b'\n').take(3).collect::<Vec<_>>().concat());
    assert!(matches!(&state, StreamState::Tampered(found) if found.line == 4), "{state:?}");
    assert!(fixture.upkeep(|upkeep| upkeep.recover()).is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compressed_stream_reads_from_any_line_and_a_pruned_one_needs_its_tombstone() {
    let fixture = Fixture::with_records(9000).await;
    fixture.ledger.close().unwrap();
    let (bytes, stream) = (fixture.bytes(), &fixture.stream);
    assert!(fixture.upkeep(|upkeep| upkeep.compress(stream)));
    assert_eq!(
        (fixture.state(false), fixture.layout.length(stream)),
        (StreamState::Closed, bytes.len() as u64)
    );
    for end in memchr::memchr_iter(b'\n', &bytes).step_by(500) {
        let mut lines = fixture.layout.lines(stream, end as u64 + 1).unwrap();
        assert_eq!(lines.next_whole().unwrap(), bytes[end + 1..].split(|byte| *byte == b'\n').next());
    }
    fixture.upkeep(|upkeep| upkeep.remove(&upkeep.condemn(stream, "test", &|_| {})?.unwrap()));
    assert_eq!(fixture.state(false), StreamState::Pruned);
    let mut forged = fixture.layout.note(Kind::Tombstone, stream).unwrap().unwrap();
    forged.text = forged.text.replace("by test", "by other");
    fixture.layout.keep(&forged).unwrap();
    assert!(matches!(fixture.state(false), StreamState::Tampered(_)));
}
