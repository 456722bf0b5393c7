//! What keeps a verdict trustworthy: nothing feeds `verdict` but its arguments, and `refute` cannot name it.

use std::process::Command;

use serde_json::Value;

/// Of every kind and for every target, tests and build scripts included.
fn dependencies_of(package: &str) -> Vec<String> {
    let words = ["metadata", "--no-deps", "--offline", "--format-version", "1"];
    let metadata: Value =
        serde_json::from_slice(&Command::new(env!("CARGO")).args(words).output().unwrap().stdout).unwrap();
    let package =
        metadata["packages"].as_array().unwrap().iter().find(|found| found["name"] == package).unwrap();
    let dependencies = package["dependencies"].as_array().unwrap();
    dependencies.iter().map(|dependency| dependency["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn verdict_stands_on_the_standard_library_alone() {
    assert_eq!(dependencies_of("veda-verdict"), [""; 0]);
}

#[test]
fn refute_has_no_way_to_the_verdict_types() {
    assert_eq!(dependencies_of("veda-refute"), ["serde_json"]);
}

#[test]
fn the_lower_crates_do_not_know_each_other() {
    let own = |package| dependencies_of(package).into_iter().filter(|name| name.starts_with("veda-"));
    assert_eq!(own("veda-policies").chain(own("veda-certs")).count(), 0);
    assert!(own("veda-verifiers").all(|name| name == "veda-verdict" || name == "veda-refute"));
}
