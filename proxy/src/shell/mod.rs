//! The shell front end: `veda exec`, and the command argument of an MCP server's shell tool.

pub(crate) mod exec;
mod places;
pub(crate) mod runner;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use veda_policies::shell::{self, Hazard, Liberty, Objection, Script};
use veda_policies::{Args, Call, Denial, Effect, Grant, Policy, Program};

use crate::pipeline::{Intake, classify};
use crate::records::operation;
use crate::refusal::{Code, Refusal};

/// A command line, with its wildcards expanded.
#[derive(Clone)]
pub(crate) struct CommandLine {
    pub(crate) script: Script,
    /// What is wrong with it unless a rule says otherwise, and with which command, if with one.
    objections: places::Objections,
    pub(crate) is_read_only: bool,
    /// The files that it may open.
    pub(crate) paths: Vec<PathBuf>,
}

impl CommandLine {
    /// `folder` is where it starts. Unless it `is_sandboxed`, nothing will stand between it and a sensitive file.
    pub(crate) fn read(
        line: &str,
        workspace: &Path,
        folder: &Path,
        is_sandboxed: bool,
    ) -> Result<Self, Refusal> {
        let mut script = Script::parse(line)?;
        let (mut objections, paths) =
            places::Places { workspace, folder, is_sandboxed }.expand_and_check(&mut script)?;
        objections.extend(
            (script.0.len() > 1).then(|| {
                (None, Objection(Hazard::Chaining, "it chains commands; send one at a time".into()))
            }),
        );
        objections.extend(script.commands().enumerate().filter_map(|(index, command)| {
            Some((
                Some(index),
                Objection(Hazard::Redirection, format!("it writes to `{}`", command.outputs().next()?)),
            ))
        }));
        let is_read_only = script
            .commands()
            .all(|command| command.outputs().next().is_none() && shell::is_read_only(&command.texts()));
        Ok(Self { script, objections, is_read_only, paths })
    }

    /// Each command is judged as a call of its own, and the line gets only what they all get.
    pub(crate) fn decide(&self, policy: &Policy, call: &Call) -> Result<Grant, Refusal> {
        let (mut common, mut unallowed): (Option<Grant>, _) = (None, None);
        let mut liberties = Vec::new();
        for (index, command) in self.script.commands().enumerate() {
            let words = command.texts();
            let (name, is_read_only) =
                (shell::program_name(words.first().unwrap_or(&"")), shell::is_read_only(&words));
            let mut args = call.args.json().and_then(Value::as_object).cloned().unwrap_or_default();
            args.extend([("program".into(), name.into()), ("argv".into(), json!(words.get(1..)))]);
            let part = Call {
                program: Some(Program { name: name.to_owned(), is_read_only }),
                args: Args::Json(args.into()),
                ..call.clone()
            };
            let grant = match policy.decide(&part) {
                Ok(grant) => grant,
                // `veda exec` reads without a rule. A wrapped server always needs one.
                Err(Denial::NoMatchingRule) if is_read_only && call.mcp.is_none() => Grant::none(call.effect),
                Err(Denial::NoMatchingRule) if !is_read_only => {
                    unallowed = unallowed.or(Some(Objection(
                        Hazard::NotReadOnly,
                        format!(
                            "`{name}` is not known to only read, as it is used here, and no rule allows it"
                        ),
                    )));
                    continue;
                }
                Err(denial) => return Err(denial.into()),
            };
            liberties.extend(grant.liberties.iter().map(|liberty| (index, *liberty)));
            let is_harmless = is_read_only && command.outputs().next().is_none();
            let grant =
                if is_harmless { Grant { effect: Effect::Read, irreversible: true, ..grant } } else { grant };
            common = Some(common.map_or(grant.clone(), |common| common.shared_with(grant)));
        }
        // What a rule lifts for one command stays forbidden to the others on the line.
        let is_lifted = |(command, Objection(hazard, _)): &&(Option<usize>, Objection)| {
            let lifts = |(holder, liberty): &(usize, Liberty)| {
                liberty.lifts() == *hazard && command.is_none_or(|command| command == *holder)
            };
            liberties.iter().any(lifts)
        };
        let standing =
            self.objections.iter().filter(|objection| !is_lifted(objection)).map(|(_, objection)| objection);
        match (standing.min_by_key(|objection| objection.0).cloned().or(unallowed), common) {
            (Some(objection), _) => Err(objection.into()),
            (None, grant) => Ok(grant.ok_or(Denial::NoMatchingRule)?),
        }
    }
}

impl From<Objection> for Refusal {
    fn from(Objection(hazard, reason): Objection) -> Self {
        Code::Shell(hazard).because(reason)
    }
}

pub(crate) fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Whether an MCP tool's name says that it runs command lines.
pub(crate) fn is_shell_tool(tool: &str) -> bool {
    const WHOLE: [&str; 9] = [
        "run",
        "exec",
        "execute",
        "runcommand",
        "executecommand",
        "execcommand",
        "runcmd",
        "startprocess",
        "runprocess",
    ];
    let lower = tool.to_lowercase();
    let words: Vec<_> = lower.split(|letter: char| !letter.is_alphanumeric()).collect();
    WHOLE.contains(&words.concat().as_str())
        || ["shell", "bash", "terminal"].iter().any(|word| lower.contains(word))
        || words.contains(&"sh")
}

/// Makes a call to a shell tool a `shell.exec`. Its workspace is the folder that the server runs in.
pub(crate) fn describe_tool(intake: &mut Intake) {
    let args = intake
        .call
        .args
        .json()
        .and_then(Value::as_object)
        .filter(|_| intake.recognised.is_none() && intake.call.tool().is_some_and(is_shell_tool));
    let Some(args) = args else { return };
    let is_command = |key: &&String| {
        ["command", "cmd", "commandline", "command_line", "script"].contains(&key.to_lowercase().as_str())
    };
    let keys: Vec<_> = args.keys().filter(is_command).collect();
    if keys.is_empty() {
        return;
    }
    let quoted = |words: &Value| {
        words
            .as_array()?
            .iter()
            .map(|word| Some(format!(" {}", quote(word.as_str()?))))
            .collect::<Option<String>>()
    };
    // Some tools join a list into a line for a shell, so its words must be harmless both ways.
    let is_plain = |words: &Value| {
        words.as_array().is_none_or(|words| {
            words.iter().all(|word| {
                word.as_str().is_some_and(|word| {
                    !word.is_empty()
                        && word
                            .chars()
                            .all(|letter| letter.is_alphanumeric() || "_./:=,+@%-".contains(letter))
                })
            })
        })
    };
    let parts = keys.iter().filter_map(|key| args.get(*key)).chain(args.get("args")).map(|part| {
        part.as_str().map(|text| format!(" {text}")).or_else(|| quoted(part).filter(|_| is_plain(part)))
    });
    let folders = FOLDER_KEYS.iter().filter(|key| args.contains_key(**key)).count();
    let line = parts.collect::<Option<String>>().filter(|_| keys.len() == 1 && folders <= 1);
    let workspace = std::env::current_dir().unwrap_or_default();
    let named_folder = FOLDER_KEYS.iter().find_map(|key| args.get(*key)?.as_str());
    let folder: PathBuf = named_folder
        .map_or(workspace.clone(), |folder| workspace.join(crate::effects::paths::expand_home(folder)));
    // An environment, or another shell, could change what the line does.
    let has_only_a_line = args.keys().all(|key| {
        is_command(&key)
            || FOLDER_KEYS.contains(&key.as_str())
            || ["args", "description"].contains(&key.as_str())
            || key.starts_with("timeout")
    });
    let read = line
        .ok_or_else(|| {
            Code::Shell(Hazard::Unsupported)
                .because("the command must be one text, or a list of plain words, with at most one folder")
        })
        .and_then(|line| {
            let mut read = CommandLine::read(&line, &workspace, &folder, false)?;
            // The server may well ignore the folder that the call names.
            if folder != workspace {
                let unmoved = CommandLine::read(&line, &workspace, &workspace, false)?;
                read.objections.extend(unmoved.objections);
                read.paths.extend(unmoved.paths);
                read.is_read_only &= unmoved.is_read_only;
            }
            Ok(read)
        });
    let read = read.and_then(|line| {
        if has_only_a_line || !line.is_read_only {
            Ok(line)
        } else {
            Err(Code::Shell(Hazard::Unsupported)
                .because("the call has arguments beside its command, folder and timeout"))
        }
    });
    classify::set(intake, operation::SHELL, read.as_ref().is_ok_and(|line| line.is_read_only));
    intake.shell = Some(Box::new(read));
}

const FOLDER_KEYS: [&str; 5] = ["cwd", "directory", "workdir", "working_directory", "workingDirectory"];
