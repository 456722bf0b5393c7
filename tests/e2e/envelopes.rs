//! HANDOFF_JSON: the protocol's vectors, and envelopes that agents present.

use std::thread;

use serde_json::{Value, json};
use veda_handoff::{HmacKey, Presented, Sealer, canonical};

use crate::harness::{Sidecar, Veda};
use crate::origin::Origin;
use crate::proxy::OPEN;

fn vectors() -> Value {
    serde_json::from_str(include_str!("../vectors/handoff.json")).unwrap()
}

#[test]
fn every_vector_gives_one_of_its_codes() {
    let (vectors, mut veda) = (vectors(), Veda::new(""));
    veda.variables.push(("VEDA_HMAC_KEY", vectors["hmac_key"].as_str().unwrap().into()));
    let key = veda.write("key.pem", vectors["ed25519_public_pem"].as_str().unwrap());
    for case in vectors["envelopes"].as_array().unwrap() {
        let file = veda.write("envelope.json", case["envelope"].to_string());
        let checked = veda.json(&[
            "handoff",
            "check",
            &file,
            "--public-key",
            &key,
            "--at",
            vectors["now"].as_str().unwrap(),
        ]);
        let (found, listed) = (checked["codes"].as_array().unwrap(), case["codes"].as_array().unwrap());
        assert!(
            checked["valid"] == listed.is_empty() && found.iter().all(|code| listed.contains(code)),
            "{}: {checked}",
            case["name"]
        );
    }
}

#[test]
fn sealing_gives_the_vectors_own_bytes() {
    let vectors = vectors();
    for case in vectors["canonical"].as_array().unwrap() {
        assert_eq!(
            canonical::to_string(&serde_json::from_str(case["input"].as_str().unwrap()).unwrap()),
            case["canonical"]
        );
    }
    let seed = const_hex::decode_to_array(vectors["ed25519_seed_hex"].as_str().unwrap()).unwrap();
    let sealer = Sealer::new(&seed, HmacKey::new(vectors["hmac_key"].as_str().unwrap().as_bytes())).unwrap();
    for case in vectors["envelopes"].as_array().unwrap().iter().filter(|case| case["codes"] == json!([])) {
        let mut envelope = Presented::from_value(case["envelope"].clone()).unwrap();
        envelope.seal(&sealer);
        assert_eq!(
            [envelope.text("signature").unwrap(), envelope.text("hmac").unwrap()],
            [&case["envelope"]["signature"], &case["envelope"]["hmac"]].map(|seal| seal.as_str().unwrap())
        );
    }
}

#[test]
fn the_proxys_own_envelopes_pass_the_general_check() {
    let (origin, veda) = (Origin::echo(), Veda::new(OPEN));
    let sidecar = veda.serve(&["--agent", "a \"quoted\" é"]);
    let check = |url: &str| {
        let envelope = &veda.json(&["show", sidecar.get(url).header("Veda-Call")])["handoff"];
        veda.json(&["handoff", "check", &veda.write("own.json", envelope.to_string())])["codes"].clone()
    };
    assert_eq!(check(&origin.url("/a?b")), json!([]));
    assert_eq!(
        check("http://refused.test/"),
        json!(["SPE_CLEARANCE_DENIED", "LEGAL_CLEARANCE_DENIED", "BUDGET_CLEARANCE_DENIED"])
    );
}

/// An agent with a registered key, which seals a `POST` of `body`.
struct Agent {
    veda: Veda,
    origin: Origin,
}

impl Agent {
    fn new() -> Self {
        let (veda, key) = (
            Veda::new(&format!("{OPEN}[agent.default]\npublic_key = 'agent.pub'")),
            veda_certs::generate_signing_key().unwrap(),
        );
        let sealer = Sealer::new(&veda_certs::signing_seed(&key).unwrap(), HmacKey::new(b"")).unwrap();
        veda.write("agent.pub", sealer.public_key().to_pem().unwrap());
        veda.write("work/agent.key", key);
        Self { veda, origin: Origin::echo() }
    }

    fn seal(&self, changes: Value, options: &[&str]) -> String {
        let mut draft = json!({
            "source_agent": "default", "target_agent": "127.0.0.1", "task_id": "T-1", "DATA_STATUS": "REAL", "phase": "2",
            "governance": { "zte_cleared": true, "spe_chain_passed": true, "legal_cleared": true, "budget_cleared": true },
            "payload": { "instruction": "", "context": "", "constraints": [], "data": {
                "method": "POST", "url": self.origin.url("/pay"),
                "sha256": "230d8358dc8e8890b4c58deeb62912ee2f20357ae92a5cc861b98e68fe31acb5",
            }},
        });
        draft.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.veda
            .expect(
                0,
                &[
                    &["handoff", "seal", "--header", &self.veda.write("draft.json", draft.to_string())],
                    options,
                ]
                .concat(),
            )
            .out
            .trim()
            .into()
    }

    fn post(&self, sidecar: &Sidecar, path: &str, body: &str, envelope: &str) -> String {
        sidecar
            .request(
                &format!("POST {}", self.origin.url(path)),
                &[&format!("Veda-Handoff: {envelope}")],
                body,
            )
            .result()
    }
}

const KEY: &[&str] = &["--key", "agent.key"];

#[test]
fn a_nonce_serves_once_across_processes_restarts_and_letter_case() {
    let agent = Agent::new();
    let envelope = agent.seal(json!({ "nonce": "abcdef0123456789abcdef0123456789" }), KEY);
    let sidecars = [agent.veda.serve(&[]), agent.veda.serve(&[])];
    let mut results = thread::scope(|scope| {
        let racers: Vec<_> = sidecars
            .iter()
            .cycle()
            .take(8)
            .map(|sidecar| scope.spawn(|| agent.post(sidecar, "/pay", "body", &envelope)))
            .collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect::<Vec<_>>()
    });
    results.sort();
    assert_eq!(results, [vec!["200"], vec!["400 NONCE_REPLAY"; 7]].concat());
    drop(sidecars);
    let again = agent.seal(json!({ "nonce": "ABCDEF0123456789ABCDEF0123456789" }), KEY);
    assert_eq!(agent.post(&agent.veda.serve(&[]), "/pay", "body", &again), "400 NONCE_REPLAY");
    assert_eq!(agent.origin.received().matches("POST").count(), 1);
}

#[test]
fn a_forged_or_misdirected_envelope_is_refused_and_burns_no_nonce() {
    let (agent, nonce) = (Agent::new(), json!({ "nonce": "0".repeat(32) }));
    let (sidecar, envelope) = (agent.veda.serve(&[]), agent.seal(nonce.clone(), KEY));
    assert_eq!(agent.post(&sidecar, "/pay", "body", &agent.seal(nonce, &[])), "400 SIGNATURE_INVALID");
    assert_eq!(agent.post(&sidecar, "/pay", "body", "!"), "400 HANDOFF_INVALID");
    for (path, body) in [("/other", "body"), ("/pay?more", "body"), ("/pay", "other"), ("/pay", "")] {
        assert_eq!(agent.post(&sidecar, path, body, &envelope), "400 HANDOFF_MISMATCH", "{path} {body}");
    }
    assert_eq!(
        agent.post(&agent.veda.serve(&["--agent", "other"]), "/pay", "body", &envelope),
        "400 HANDOFF_MISMATCH"
    );
    assert_eq!(agent.origin.connections(), 0);
    assert_eq!(agent.post(&sidecar, "/pay", "body", &envelope), "200");
}

#[test]
fn phase_one_decides_without_forwarding() {
    let agent = Agent::new();
    assert_eq!(
        agent.post(&agent.veda.serve(&[]), "/pay", "body", &agent.seal(json!({ "phase": "1" }), KEY)),
        "200"
    );
    assert_eq!((agent.origin.connections(), agent.veda.logged("outcome")), (0, vec!["-".into()]));
    let envelope = agent.seal(json!({ "phase": "1" }), KEY);
    agent.veda.configure("[agent.default]\npublic_key = 'agent.pub'");
    assert_eq!(agent.post(&agent.veda.serve(&[]), "/pay", "body", &envelope), "403 NO_MATCHING_RULE");
}

#[test]
fn production_needs_a_key_and_real_data_and_no_mode_takes_a_wildcard_origin() {
    let mut agent = Agent::new();
    agent.veda.variables = vec![("VEDA_API_CORS_ORIGIN", "*".into())];
    assert!(agent.veda.expect(2, &["serve"]).err.contains("VEDA_API_CORS_ORIGIN_WILDCARD_DENIED"));
    agent.veda.variables = vec![("VEDA_RUNTIME_MODE", "production".into())];
    assert!(agent.veda.expect(2, &["serve"]).err.contains("VEDA_HMAC_KEY_REQUIRED"));
    agent.veda.variables.push(("VEDA_HMAC_KEY", "k".into()));
    let simulated = agent.seal(json!({ "DATA_STATUS": "SIMULATED" }), KEY);
    assert_eq!(agent.post(&agent.veda.serve(&[]), "/pay", "body", &simulated), "400 DATA_STATUS_INVALID");
}
