//! The ledger's signed notes, kept a second time: whoever cuts a stream must change the store too.

use veda_ledger::{Kind, Note};

use super::{Access, Result, Store};

impl Store {
    /// A tree head never replaces a larger one.
    pub(crate) fn keep_notes(&self, notes: &[Note]) -> Result<()> {
        let upsert = "INSERT INTO notes VALUES (?1, ?2, ?3, ?4) ON CONFLICT (kind, subject)
                      DO UPDATE SET size = ?3, note = ?4 WHERE notes.size <= ?3";

        if notes.is_empty() {
            return Ok(());
        }
        self.transact(Access::Statement, |sql| {
            notes.iter().try_for_each(|note| {
                sql.execute(upsert, (note.kind, &note.subject, note.size(), &note.text)).map(drop)
            })
        })
    }

    pub(crate) fn notes(&self) -> Result<Vec<Note>> {
        let rows = self.transact(Access::Read, |sql| {
            sql.rows("SELECT kind, subject, note FROM notes ORDER BY subject", ())
        })?;
        Ok(rows.into_iter().map(|(kind, subject, text)| Note { kind, subject, text }).collect())
    }

    pub(crate) fn head(&self, stream: &str) -> Result<Option<Note>> {
        let query = "SELECT note FROM notes WHERE kind = 'head' AND subject = ?1";
        let text = self.transact(Access::Read, |sql| sql.column(query, [stream]))?.pop();
        Ok(text.map(|text| Note { kind: Kind::Head, subject: stream.into(), text }))
    }
}
