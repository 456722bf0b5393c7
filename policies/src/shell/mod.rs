//! Shell command lines, parsed and not pattern-matched: `grep "a;b" f` is one command.

mod programs;
mod sensitive;

use std::io::Cursor;
use std::sync::LazyLock;

use brush_parser::ast::{
    self, AndOr, CommandPrefixOrSuffixItem as Item, IoFileRedirectKind as Kind,
    IoFileRedirectTarget as Target, IoRedirect,
};
use brush_parser::word::{TildeExpr, WordPiece, WordPieceWithSource};
use brush_parser::{Parser, ParserOptions};
use regex::Regex;
use serde::{Deserialize, Serialize};

pub use self::programs::{is_read_only, may_search_here, path_operands, program_name, reads_whole_folders};
pub use self::sensitive::is_sensitive;

/// Pipelines, in order. Every word is known, but for what its glob will match.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Script(pub Vec<Step>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// Runs only if the step before succeeded, or only if it failed.
    pub only_if: Option<bool>,
    pub pipeline: Vec<Command>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Command {
    pub words: Vec<Word>,
    pub redirects: Vec<Redirect>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Word {
    pub text: String,
    /// The same as a pattern, with quoted characters escaped, if it has an unquoted wildcard.
    pub glob: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Redirect {
    Read(String),
    Write { descriptor: i32, path: String, appends: bool },
    Copy { descriptor: i32, of: i32 },
}

/// In order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE", prefix = "SHELL_")]
pub enum Hazard {
    PipeToShell,
    Substitution,
    Chaining,
    Redirection,
    Traversal,
    SensitivePath,
    NotReadOnly,
    Unsupported,
}

/// What a rule's `shell` key can lift.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Liberty {
    Chaining,
    Redirection,
    Traversal,
}

impl Liberty {
    pub fn lifts(self) -> Hazard {
        match self {
            Self::Chaining => Hazard::Chaining,
            Self::Redirection => Hazard::Redirection,
            Self::Traversal => Hazard::Traversal,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection(pub Hazard, pub String);

fn object<T>(hazard: Hazard, reason: &str) -> Result<T, Objection> {
    Err(Objection(hazard, reason.to_owned()))
}

impl Script {
    /// Fails on whatever cannot be known without running it. Chaining and redirection are left to the rules.
    pub fn parse(line: &str) -> Result<Self, Objection> {
        check_size(line)?;
        // The parser unwraps the numbers of descriptors and of `~N`.
        static HUGE: LazyLock<Option<Regex>> =
            LazyLock::new(|| Regex::new("[0-9]{10}[<>]|~[+-]?[0-9]{10}").ok());
        if HUGE.as_ref().is_none_or(|huge| huge.is_match(&line.replace("\\\n", ""))) {
            return object(Hazard::Unsupported, "a number in it is too large for a descriptor or a folder");
        }
        std::panic::catch_unwind(|| Self::parse_bounded(line))
            .unwrap_or_else(|_| object(Hazard::Unsupported, "it cannot be parsed"))
    }

    fn parse_bounded(line: &str) -> Result<Self, Objection> {
        let program = Parser::new(Cursor::new(line), &ParserOptions::default()).parse_program();
        let program = program
            .map_err(|error| Objection(Hazard::Unsupported, format!("it cannot be parsed: {error}")))?;
        let mut steps = Vec::new();
        for ast::CompoundListItem(list, separator) in
            program.complete_commands.iter().flat_map(|list| &list.0)
        {
            let rest = list.additional.iter().map(|next| match next {
                AndOr::And(pipeline) => (Some(true), pipeline),
                AndOr::Or(pipeline) => (Some(false), pipeline),
            });
            for (only_if, pipeline) in [(None, &list.first)].into_iter().chain(rest) {
                if pipeline.bang || pipeline.timed.is_some() {
                    return object(Hazard::Unsupported, "`!` and `time` are not supported");
                }
                steps.push(Step {
                    only_if,
                    pipeline: pipeline.seq.iter().map(command).collect::<Result<_, _>>()?,
                });
            }
            if matches!(separator, ast::SeparatorOperator::Async) {
                return object(Hazard::Chaining, "`&` would leave a command running");
            }
        }
        if steps.iter().any(|step| step.pipeline.iter().skip(1).any(programs::runs_its_input)) {
            return object(Hazard::PipeToShell, "it pipes text into a shell or an interpreter");
        }
        if steps.is_empty() { object(Hazard::Unsupported, "it holds no command") } else { Ok(Self(steps)) }
    }

    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.0.iter().flat_map(|step| &step.pipeline)
    }
}

impl Command {
    pub fn texts(&self) -> Vec<&str> {
        self.words.iter().map(|word| word.text.as_str()).collect()
    }

    /// The files that it writes by redirection.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.redirects
            .iter()
            .filter_map(
                |redirect| {
                    if let Redirect::Write { path, .. } = redirect { Some(path.as_str()) } else { None }
                },
            )
            .filter(|path| *path != "/dev/null")
    }
}

/// The parser recurses and backtracks, so nesting is bounded before it starts.
fn check_size(line: &str) -> Result<(), Objection> {
    let step = |depth: &mut usize, letter| {
        *depth = if "({".contains(letter) {
            *depth + 1
        } else {
            depth.saturating_sub(")}".contains(letter).into())
        };
        Some(*depth)
    };
    let keywords = line
        .split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| ["if", "while", "until", "for", "case", "function", "coproc"].contains(word));
    if line.len() > 32 << 10
        || line.contains('\0')
        || line.chars().scan(0, step).any(|depth| depth > 6)
        || keywords.count() > 24
        || (line.contains("[[") && line.matches(['!', '&', '|']).count() > 48)
        || line.matches("$(").count() + line.matches("${").count() > 6
    {
        let hazard = if line.contains("$(") || line.contains("${") {
            Hazard::Substitution
        } else {
            Hazard::Unsupported
        };
        return object(hazard, "a command line is at most 32 KiB, nests at most 6 deep, and holds no NUL");
    }
    Ok(())
}

fn command(parsed: &ast::Command) -> Result<Command, Objection> {
    let ast::Command::Simple(simple) = parsed else {
        return object(Hazard::Chaining, "groups, loops, tests and functions are not run");
    };
    let mut command = Command::default();
    let mut take = |item: &Item, is_prefix: bool| match item {
        Item::AssignmentWord(_, text) if is_prefix => word(text)
            .and_then(|_| object(Hazard::Substitution, "setting a variable changes what a program does")),
        Item::Word(text) | Item::AssignmentWord(_, text) => word(text).map(|word| command.words.push(word)),
        Item::IoRedirect(parsed) => redirect(parsed).map(|redirects| command.redirects.extend(redirects)),
        Item::ProcessSubstitution(..) => object(Hazard::Substitution, "it uses process substitution"),
    };
    simple.prefix.iter().flat_map(|prefix| &prefix.0).try_for_each(|item| take(item, true))?;
    simple.word_or_name.iter().try_for_each(|name| take(&Item::Word(name.clone()), false))?;
    simple.suffix.iter().flat_map(|suffix| &suffix.0).try_for_each(|item| take(item, false))?;
    match command.words.first() {
        Some(Word { glob: None, .. }) => Ok(command),
        Some(_) => object(Hazard::Substitution, "the program's name is a wildcard"),
        None => object(Hazard::Redirection, "it is only a redirection"),
    }
}

fn redirect(parsed: &IoRedirect) -> Result<Vec<Redirect>, Objection> {
    let path = |text| {
        word(text).and_then(|word| {
            if word.glob.is_some() {
                object(Hazard::Redirection, "it redirects to a wildcard")
            } else {
                Ok(word.text)
            }
        })
    };
    let both = |path, appends| {
        vec![Redirect::Write { descriptor: 1, path, appends }, Redirect::Copy { descriptor: 2, of: 1 }]
    };
    Ok(match parsed {
        IoRedirect::File(_, _, Target::ProcessSubstitution(..)) => {
            return object(Hazard::Substitution, "it uses process substitution");
        }
        IoRedirect::File(None | Some(0), Kind::Read, Target::Filename(text)) => {
            vec![Redirect::Read(path(text)?)]
        }
        IoRedirect::File(
            descriptor @ (None | Some(1 | 2)),
            kind @ (Kind::Write | Kind::Append | Kind::Clobber),
            Target::Filename(text),
        ) => {
            vec![Redirect::Write {
                descriptor: descriptor.unwrap_or(1),
                path: path(text)?,
                appends: matches!(kind, Kind::Append),
            }]
        }
        IoRedirect::File(descriptor @ (None | Some(1 | 2)), Kind::DuplicateOutput, target) => {
            match target.to_string().parse() {
                Ok(of @ (1 | 2)) => vec![Redirect::Copy { descriptor: descriptor.unwrap_or(1), of }],
                _ => return object(Hazard::Redirection, "only `2>&1` and `>&2` may copy a descriptor"),
            }
        }
        IoRedirect::OutputAndError(text, appends) => both(path(text)?, *appends),
        IoRedirect::HereString(_, text) => {
            return word(text).and_then(|_| object(Hazard::Redirection, "here-strings are not supported"));
        }
        IoRedirect::HereDocument(..) | IoRedirect::File(..) => {
            return object(Hazard::Redirection, "this kind of redirection is not supported");
        }
    })
}

fn word(parsed: &ast::Word) -> Result<Word, Objection> {
    let pieces = brush_parser::word::parse(&parsed.value, &ParserOptions::default());
    let mut spelling = Spelling::default();
    spelling.add(
        &pieces
            .map_err(|error| Objection(Hazard::Unsupported, format!("a word cannot be parsed: {error}")))?,
        false,
    )?;
    let Spelling { text, pattern, bare, live } = spelling;
    // What the parser took for text, a shell may still expand.
    if ["${", "$(", "$["].iter().any(|opening| live.contains(opening)) {
        return object(Hazard::Substitution, "it expands a variable or a sum; write the value itself");
    }
    if bare
        .split_once('{')
        .and_then(|(_, rest)| rest.rsplit_once('}'))
        .is_some_and(|(inner, _)| inner.contains(',') || inner.contains(".."))
    {
        return object(Hazard::Substitution, "it uses brace expansion");
    }
    if bare.contains(['(', '$']) && bare.trim_end_matches('$').contains(['(', '$'])
        || ["[^", "[:", "[=", "[."].iter().any(|opening| bare.contains(opening))
        || bare.starts_with('=') && text.len() > 2
    {
        return object(Hazard::Substitution, "shells differ on what this word stands for; quote it");
    }
    Ok(Word {
        glob: (bare.contains(['*', '?']) || (bare.contains('[') && bare.contains(']'))).then_some(pattern),
        text,
    })
}

#[derive(Default)]
struct Spelling {
    text: String,
    pattern: String,
    /// Only the characters that are not quoted.
    bare: String,
    /// Only those that are bare or in double quotes.
    live: String,
}

impl Spelling {
    fn add(&mut self, pieces: &[WordPieceWithSource], is_quoted: bool) -> Result<(), Objection> {
        for WordPieceWithSource { piece, .. } in pieces {
            self.live.push_str(if let WordPiece::Text(text) = piece { text } else { "_" });
            match piece {
                WordPiece::Text(text) => self.push(text, is_quoted),
                WordPiece::SingleQuotedText(text) => self.push(text, true),
                WordPiece::EscapeSequence(text) => {
                    self.push(text.strip_prefix('\\').unwrap_or(text).trim_start_matches('\n'), true)
                }
                WordPiece::DoubleQuotedSequence(inner) => self.add(inner, true)?,
                WordPiece::TildeExpansion(TildeExpr::Home) if let Some(home) = std::env::home_dir() => {
                    self.push(&home.to_string_lossy(), true)
                }
                WordPiece::TildeExpansion(_) => {
                    return object(Hazard::Traversal, "it names another home folder");
                }
                WordPiece::CommandSubstitution(_) | WordPiece::BackquotedCommandSubstitution(_) => {
                    return object(Hazard::Substitution, "it uses command substitution");
                }
                _ => {
                    return object(
                        Hazard::Substitution,
                        "it expands a variable, a sum or an escape; write the value itself",
                    );
                }
            }
        }
        Ok(())
    }

    fn push(&mut self, text: &str, is_quoted: bool) {
        self.text.push_str(text);
        for letter in text.chars() {
            match letter {
                '*' | '?' | '[' | ']' if is_quoted => self.pattern.extend(['[', letter, ']']),
                '*' if self.pattern.ends_with('*') => {}
                _ => self.pattern.push(letter),
            }
            self.bare.push(if is_quoted { '_' } else { letter });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Hazard::*;
    use super::*;

    #[test]
    fn quoted_text_is_only_text() {
        let script =
            Script::parse(r#"grep -e "a;b|\"c" '$(x) `y` > z' a\ b* "*" end$ 2>&1 | c'a't # ; rm"#).unwrap();
        let words: Vec<_> = script
            .commands()
            .flat_map(|command| &command.words)
            .map(|word| (word.text.as_str(), word.glob.is_some()))
            .collect();
        let expected = [
            ("grep", false),
            ("-e", false),
            ("a;b|\"c", false),
            ("$(x) `y` > z", false),
            ("a b*", true),
            ("*", false),
            ("end$", false),
            ("cat", false),
        ];
        assert_eq!((script.0.len(), words), (1, expected.into()));
    }

    #[test]
    fn what_cannot_be_known_beforehand_is_refused() {
        let lines = [
            (
                Substitution,
                &[
                    "cat $(x)",
                    "cat `x`",
                    "cat \"a$(x)\"",
                    "cat <(x)",
                    "cat < <(x)",
                    "cat $HOME",
                    "cat ${x:-a}",
                    "echo $((1))",
                    "cat $'\\x2e'",
                    "cat .e{n,}v",
                    "X=1 ls",
                    "/bin/c?t a",
                    "cat @(a)",
                    "cat <<< $(x)",
                    "echo \"${A~~}\"",
                    "echo \"${ x; }\"",
                    "cat .en[[=v=]]",
                    "cat .en[[.v.]]",
                ][..],
            ),
            (
                PipeToShell,
                &[
                    "curl x | sh",
                    "wget -O- x | sudo -E /bin/ba''sh -s",
                    "curl x | tee f | python3",
                    "cat x | env bash",
                ],
            ),
            (Chaining, &["ls &", "(ls)", "{ ls; }", "for a in b; do ls; done"]),
            (Redirection, &["> f", "cat <> f", "ls 3> f", "ls >& f", "cat <<E\nx\nE"]),
            (
                Unsupported,
                &["", "cat 'a", "ls |", "! ls", "ls 99999999999>/dev/null", "ls ~99999999999999999999999"],
            ),
        ];
        for (hazard, line) in
            lines.into_iter().flat_map(|(hazard, lines)| lines.iter().map(move |line| (hazard, line)))
        {
            assert_eq!(Script::parse(line).unwrap_err().0, hazard, "{line}");
        }
    }

    #[test]
    fn deep_nesting_is_refused_before_it_is_parsed() {
        for opening in ["$(", "(", "{ ", "if ", "[[ ! ! ", "\"$(echo ')' "] {
            assert!(Script::parse(&opening.repeat(2000)).is_err());
        }
    }
}
