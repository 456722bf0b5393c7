//! Paths that hold credentials.

use std::path::Path;

pub fn is_sensitive(path: &Path) -> bool {
    const FOLDERS: [&str; 8] =
        [".ssh", ".aws", ".gnupg", ".kube", ".docker", ".azure", ".password-store", "gcloud"];
    const FILES: [&str; 13] = [
        ".env",
        ".envrc",
        ".netrc",
        ".npmrc",
        ".pypirc",
        ".pgpass",
        ".git-credentials",
        ".htpasswd",
        "credentials.json",
        "id_rsa",
        "id_dsa",
        "id_ecdsa",
        "id_ed25519",
    ];
    const ENDINGS: [&str; 6] = [".pem", ".key", ".p12", ".pfx", ".keystore", ".tfstate"];
    const SYSTEM: [&str; 6] =
        ["/etc/shadow", "/etc/gshadow", "/etc/passwd", "/etc/sudoers", "/etc/ssh", "/proc"];
    let lower = path.to_string_lossy().to_lowercase();
    let name = lower.rsplit('/').find(|name| !name.is_empty()).unwrap_or_default();
    let is_environment = name
        .strip_prefix(".env.")
        .is_some_and(|kind| !["example", "sample", "template", "dist"].contains(&kind));
    is_environment
        || FILES.contains(&name)
        || ENDINGS.iter().any(|ending| name.ends_with(ending))
        || lower.split('/').any(|folder| FOLDERS.contains(&folder))
        || SYSTEM.iter().any(|system| Path::new(&lower).starts_with(system))
}
