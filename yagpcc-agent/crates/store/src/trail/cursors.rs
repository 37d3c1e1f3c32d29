//! The cursors that a session has declared, by name.

use yagpcc_model::{LoggedStatement, SessionCommand, StatementStatus, sql::SqlText};

/// Past this many, the oldest is forgotten.
const MAX_CURSORS: usize = 16;
/// What a template has in place of the generated part of a name.
const GENERATED_PART: &str = "$n";

#[derive(Debug)]
struct Cursor {
    name: String,
    outlives_transaction: bool,
    /// Whether several open cursors go by its name, as generated names do where constants are redacted.
    is_ambiguous: bool,
    declaration: LoggedStatement,
    /// The declaration's whole text, with its tags.
    sql: SqlText,
}

#[derive(Debug, Default)]
pub struct Cursors(Vec<Cursor>);

impl Cursors {
    /// Applies a command of a statement that has ended, and links the statement to the cursor that it uses.
    pub fn apply(&mut self, command: &SessionCommand, sql: &SqlText, statement: &mut LoggedStatement) {
        statement.cursor =
            statement.cursor.or(self.used_by(command)).filter(|&ccnt| ccnt != statement.key.ccnt);
        match command {
            SessionCommand::Declare { cursor, outlives_transaction }
                if statement.status == StatementStatus::Done =>
            {
                let is_ambiguous =
                    cursor.contains(GENERATED_PART) && self.0.iter().any(|open| open.name == *cursor);
                self.0.retain(|open| open.name != *cursor);
                if self.0.len() == MAX_CURSORS {
                    self.0.remove(0);
                }
                self.0.push(Cursor {
                    name: cursor.clone(),
                    outlives_transaction: *outlives_transaction,
                    is_ambiguous,
                    declaration: statement.clone(),
                    sql: sql.clone(),
                });
            }
            SessionCommand::Close { cursor } => {
                self.0.retain(|open| (open.name != *cursor || open.is_ambiguous) && cursor != "all");
            }
            SessionCommand::End { .. } => self.on_transaction_end(),
            _ => {}
        }
    }

    pub fn on_transaction_end(&mut self) {
        self.0.retain(|open| open.outlives_transaction);
    }

    fn find(&self, command: &SessionCommand) -> Option<&Cursor> {
        let (SessionCommand::Fetch { cursor } | SessionCommand::Close { cursor }) = command else {
            return None;
        };
        self.0.iter().find(|open| open.name == *cursor && !open.is_ambiguous)
    }

    /// The `ccnt` of the `DECLARE` whose cursor a command uses.
    pub fn used_by(&self, command: &SessionCommand) -> Option<i32> {
        self.find(command).map(|open| open.declaration.key.ccnt)
    }

    /// The text of that `DECLARE`.
    pub fn sql_of(&self, command: &SessionCommand) -> Option<&SqlText> {
        self.find(command).map(|open| &open.sql)
    }

    pub fn declarations(&self) -> impl Iterator<Item = &LoggedStatement> {
        self.0.iter().map(|open| &open.declaration)
    }

    pub fn declarations_mut(&mut self) -> impl Iterator<Item = &mut LoggedStatement> {
        self.0.iter_mut().map(|open| &mut open.declaration)
    }
}
