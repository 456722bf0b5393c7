//! Mistakes in a file, shown as a compiler shows them.

use std::fmt;
use std::path::{Path, PathBuf};

use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource, Report};
use serde_json::{Value, json};
use veda_policies::Mistake;

#[derive(Debug)]
pub(crate) struct Mistakes {
    path: PathBuf,
    text: String,
    mistakes: Vec<Mistake>,
}

impl Mistakes {
    pub(crate) fn new(path: &Path, text: &str, mut mistakes: Vec<Mistake>) -> Self {
        mistakes.sort_by_key(|mistake| mistake.span.start);
        // A space for each carriage return keeps every position.
        Self { path: path.to_owned(), text: text.replace("\r\n", " \n"), mistakes }
    }

    pub(crate) fn to_json(&self) -> Value {
        let describe = |mistake: &Mistake| {
            let line = self.text.bytes().take(mistake.span.start).filter(|byte| *byte == b'\n').count() + 1;
            json!({ "file": self.path.to_string_lossy(), "line": line, "message": mistake.message, "help": mistake.help })
        };
        self.mistakes.iter().map(describe).collect()
    }
}

impl fmt::Display for Mistakes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let handler =
            GraphicalReportHandler::new_themed(GraphicalTheme::unicode_nocolor()).with_wrap_lines(false);
        writeln!(
            formatter,
            "{} in {}",
            crate::terminal::count(self.mistakes.len(), "mistake"),
            self.path.display()
        )?;
        for mistake in self.mistakes.iter().take(MAX_SHOWN) {
            let mut diagnostic = MietteDiagnostic::new(&mistake.message)
                .with_label(LabeledSpan::underline(mistake.span.clone()));
            diagnostic.help.clone_from(&mistake.help);
            let report = Report::new(diagnostic)
                .with_source_code(NamedSource::new(self.path.to_string_lossy(), self.text.clone()));
            writeln!(formatter)?;
            handler.render_report(formatter, report.as_ref())?;
        }
        Ok(())
    }
}

impl std::error::Error for Mistakes {}

const MAX_SHOWN: usize = 20;
