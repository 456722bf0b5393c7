//! What a verification found, as text and as JSON.

use serde_json::{Value, json};
use veda_verdict::{Ruling, Verdict};
use veda_verifiers::contract::Dossier;
use veda_verifiers::{Evidence, Judgement};

use super::short;
use crate::terminal::inert;

pub(super) enum Finding {
    Call {
        id: String,
        evidence: Evidence,
    },
    Contract {
        id: String,
        subject: String,
        dossier: Dossier,
        suggestions: Option<Vec<veda_refute::Suggestion>>,
    },
}

impl Finding {
    pub(super) fn verdict(&self) -> Verdict {
        match self {
            Self::Call { evidence, .. } => evidence.ruling().verdict(),
            Self::Contract { dossier, .. } => dossier.verdict(),
        }
    }

    pub(super) fn to_json(&self) -> Value {
        let ruled = |ruling: &Ruling, mut value: Value| {
            let members = [
                ("verdict", json!(ruling.verdict().as_str())),
                ("confidence", json!(ruling.confidence().map(|level| level.as_str()))),
                ("reason", json!(ruling.reason())),
            ];
            value
                .as_object_mut()
                .into_iter()
                .for_each(|value| value.extend(members.clone().map(|(key, member)| (key.into(), member))));
            value
        };
        match self {
            Self::Call { id, evidence } => ruled(
                &evidence.ruling(),
                json!({ "call": id, "checks": evidence.judgements(), "candidates": evidence.candidates(), "evidence": evidence }),
            ),
            Self::Contract { id, subject, dossier, suggestions } => {
                let checks = dossier.checks.iter().zip(dossier.rulings()).map(|(check, ruling)| {
                    let items: Vec<_> = check
                        .items
                        .iter()
                        .map(|(name, item)| {
                            ruled(&item.ruling(), json!({ "name": name, "checks": check.judgements(item) }))
                        })
                        .collect();
                    ruled(&ruling, json!({ "name": check.name, "items": items }))
                });
                let suggestions: Option<Vec<_>> = suggestions
                    .as_ref()
                    .map(|all| all.iter().map(|one| json!({ "gap": one.gap, "toml": one.toml })).collect());
                json!({ "verdict": self.verdict().as_str(), "run": subject, "verification": id, "checks": checks.collect::<Vec<_>>(), "suggestions": suggestions, "evidence": dossier })
            }
        }
    }

    pub(super) fn tree(&self) -> String {
        let mut lines = Vec::new();
        match self {
            Self::Call { id, evidence } => {
                describe(&mut lines, "", &format!("call {}", short(id)), evidence, evidence.judgements())
            }
            Self::Contract { subject, dossier, suggestions, .. } => {
                lines.push(format!("{}  run {}", self.verdict().as_str(), inert(subject)));
                for (check, ruling) in dossier.checks.iter().zip(dossier.rulings()) {
                    lines.push(headline("  ", &check.name, &ruling));
                    for (name, item) in check.items.iter().take(MAX_ITEMS_SHOWN) {
                        let own =
                            item.judgements().into_iter().filter(|judgement| judgement.holds != Some(true));
                        describe(&mut lines, "    ", name, item, own.chain(check.judgements(item)).collect());
                    }
                    lines.extend((check.items.len() > MAX_ITEMS_SHOWN).then(|| {
                        format!("    and {} more; --json lists them", check.items.len() - MAX_ITEMS_SHOWN)
                    }));
                }
                lines.extend(
                    suggestions
                        .iter()
                        .flatten()
                        .map(|suggestion| format!("\n# {}:\n{}", inert(&suggestion.gap), suggestion.toml)),
                );
                lines.extend(
                    suggestions
                        .as_ref()
                        .filter(|all| all.is_empty())
                        .map(|_| "\nNo gap was found in the contract.".to_owned()),
                );
            }
        }
        lines.join("\n")
    }
}

fn headline(indent: &str, name: &str, ruling: &Ruling) -> String {
    let confidence =
        ruling.confidence().map(|confidence| format!(" ({})", confidence.as_str())).unwrap_or_default();
    format!("{indent}{}{confidence}  {}: {}", ruling.verdict().as_str(), inert(name), inert(ruling.reason()))
}

fn describe(
    lines: &mut Vec<String>,
    indent: &str,
    name: &str,
    evidence: &Evidence,
    judgements: Vec<Judgement>,
) {
    lines.push(headline(indent, name, &evidence.ruling()));
    let candidates =
        evidence.candidates().into_iter().filter(|_| evidence.ruling().verdict() != Verdict::Pass);
    lines.extend(candidates.map(|(id, finding)| format!("{indent}  {}: {finding}", inert(&id))));
    lines.extend(
        judgements.iter().map(|judgement| format!("{indent}  {}", super::show::judgement(judgement))),
    );
}

pub(super) fn exit_status(verdict: Verdict) -> u8 {
    match verdict {
        Verdict::Pass => 0,
        Verdict::Fail => 1,
        Verdict::Inconclusive => 3,
    }
}

const MAX_ITEMS_SHOWN: usize = 20;
