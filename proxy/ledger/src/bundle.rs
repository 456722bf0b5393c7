//! Some of a ledger's lines, each with its proof, in one signed file that verifies anywhere.

use std::collections::BTreeSet;
use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;
use veda_handoff::{HmacKey, PublicKey, SCHEMA_VERSION, Sealer, canonical};

use crate::chain::GENESIS;
use crate::tree::{self, Tree};
use crate::walk::check_seals;
use crate::{Finding, Kind, Layout, Note};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    pub veda_bundle: u32,
    /// Such as `{"run": "…"}`.
    pub subject: Value,
    pub exported_at: String,
    /// In PEM. The first signs the bundle, and so vouches for the rest.
    pub public_keys: Vec<String>,
    pub streams: Vec<Excerpt>,
    /// Arguments and evidence. They are not in the tree, so only the bundle's signature covers them.
    pub details: Vec<Value>,
    pub signature: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Excerpt {
    pub stream: String,
    pub tree_head: String,
    pub records: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// From 0.
    pub index: u64,
    pub line: String,
    pub proof: Vec<String>,
}

impl Excerpt {
    /// The lines that start at `offsets`. Nothing, if the stream's tree head does not cover them all yet.
    pub fn take(
        layout: &Layout,
        stream: &str,
        offsets: &BTreeSet<u64>,
        keys: &[PublicKey],
    ) -> io::Result<Option<Self>> {
        let Some(note) = layout.note(Kind::Head, stream)? else { return Ok(None) };
        let head = note
            .head(keys)
            .ok_or_else(|| io::Error::other(format!("the tree head of {stream} has no valid signature")))?;
        let (mut lines, mut leaves, mut taken) = (layout.lines(stream, 0)?, Vec::new(), Vec::new());
        while (leaves.len() as u64) < head.size {
            let is_wanted = offsets.contains(&lines.offset());
            let Some(line) = lines.next_whole()? else { break };
            taken.extend(is_wanted.then(|| (leaves.len(), String::from_utf8_lossy(line).into_owned())));
            leaves.push(tree::leaf(line));
        }
        let tree = Tree::new(leaves);
        let record = |(index, line)| Record {
            index: index as u64,
            line,
            proof: tree.proof(index).iter().map(|hash| BASE64_STANDARD.encode(hash)).collect(),
        };
        let records: Vec<_> = taken.into_iter().map(record).collect();
        Ok((records.len() == offsets.len()).then(|| Self {
            stream: stream.into(),
            tree_head: note.text,
            records,
        }))
    }

    pub fn verify(&self, keys: &[PublicKey]) -> Result<(), Finding> {
        use rayon::prelude::*;
        let note = Note { kind: Kind::Head, subject: self.stream.clone(), text: self.tree_head.clone() };
        let head = note
            .head(keys)
            .ok_or(Finding { line: 1, reason: "its tree head has no valid signature".into() })?;
        let check = |Record { index, line, proof }: &Record| {
            let proof = proof
                .iter()
                .map(|hash| BASE64_STANDARD.decode(hash).ok()?.try_into().ok())
                .collect::<Option<Vec<_>>>();
            let root = proof.and_then(|proof| {
                tree::root_from_proof(tree::leaf(line.as_bytes()), *index, head.size, &proof)
            });
            let is_included =
                if root == Some(head.root) { Ok(()) } else { Err("it is not in the signed tree") };
            let fault = is_included.and_then(|()| check_seals(line.as_bytes(), keys, &[])).err()?;
            Some(Finding { line: index.saturating_add(1), reason: fault.into() })
        };
        self.records.par_iter().find_map_first(check).map_or(Ok(()), Err)
    }
}

impl Bundle {
    pub const FORMAT: u32 = 1;

    pub fn sign(&mut self, sealer: &Sealer) -> serde_json::Result<()> {
        self.signature = BASE64_STANDARD.encode(sealer.sign(&self.signed_bytes()?));
        Ok(())
    }

    pub fn keys(&self) -> Vec<PublicKey> {
        self.public_keys.iter().map_while(|pem| PublicKey::from_pem(pem).ok()).collect()
    }

    /// Whether its own first key signed all of it. Whose key that is, is for the caller to judge.
    pub fn is_signed(&self) -> bool {
        self.keys()
            .first()
            .zip(self.signed_bytes().ok())
            .is_some_and(|(key, bytes)| key.verifies(&bytes, &self.signature))
    }

    /// The same however the file was indented.
    fn signed_bytes(&self) -> serde_json::Result<Vec<u8>> {
        let Self { veda_bundle, subject, exported_at, public_keys, streams, details, signature: _ } = self;
        serde_json::to_vec(&("veda bundle", veda_bundle, subject, exported_at, public_keys, streams, details))
    }

    /// The same spans in the protocol's older bundle, which only a holder of the HMAC key can check.
    /// It wants one chain from `GENESIS`, so they are chained anew, oldest first.
    pub fn to_hmac_bundle(&self, workflow: &str, key: &HmacKey) -> serde_json::Result<Value> {
        let lines = self
            .streams
            .iter()
            .flat_map(|excerpt| &excerpt.records)
            .map(|record| serde_json::from_str(&record.line));
        let mut spans: Vec<serde_json::Map<String, Value>> = lines.collect::<Result<_, _>>()?;
        spans.sort_by_cached_key(|span| span.get("timestamp").map(Value::to_string));
        let mut previous = Value::from(GENESIS);
        for span in &mut spans {
            span.insert("prev_hmac".into(), previous);
            previous = const_hex::encode(key.tag(canonical::without(span, &["hmac"]).as_bytes())).into();
            span.insert("hmac".into(), previous.clone());
        }
        let mut bundle = json!({
            "bundle_id": Uuid::new_v4(),
            "workflow_id": workflow,
            "exported_at": self.exported_at,
            "schema_version": SCHEMA_VERSION,
            "span_count": spans.len(),
            "hmac_chain_valid": true,
            "spans": spans,
        });
        let tag = const_hex::encode(key.tag(canonical::to_string(&bundle).as_bytes()));
        bundle.as_object_mut().map(|members| members.insert("bundle_hmac".into(), tag.into()));
        Ok(bundle)
    }
}

/// Whether a document that is an older bundle has the right `bundle_hmac`.
pub fn has_valid_hmac(bundle: &Value, key: &HmacKey) -> bool {
    let is_bundle = ["bundle_hmac", "bundle_id", "span_count"].iter().any(|name| bundle.get(name).is_some());
    let Some(members) = bundle.as_object().filter(|_| is_bundle) else { return true };
    let tag = members.get("bundle_hmac").unwrap_or(&Value::Null);
    key.verifies(
        &[canonical::without(members, &["bundle_hmac"]).as_bytes()],
        tag.as_str().unwrap_or_default().as_bytes(),
    )
}
