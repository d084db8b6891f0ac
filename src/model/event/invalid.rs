//! Why input was refused, and where in it the cause is.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    NotUtf8,
    NotJson,
    TooLarge,
    BadValue,
    KeyReused,
    BadSignature,
    SchemaViolation,
    UnsupportedType,
}

#[derive(Debug, Clone, thiserror::Error)]
pub struct Invalid {
    pub fault: Fault,
    pub reason: String,
    pub field: Option<String>,
    /// The event's place in its batch, from 0.
    pub index: Option<usize>,
    /// The line of the body on which that event starts, from 1.
    pub line: Option<usize>,
}

impl Invalid {
    pub fn new(fault: Fault, reason: impl ToString) -> Self {
        Self { fault, reason: reason.to_string(), field: None, index: None, line: None }
    }

    pub fn field(field: &str, reason: impl ToString) -> Self {
        Self::new(Fault::BadValue, reason).in_field(field)
    }

    pub fn in_field(self, field: &str) -> Self {
        Self { field: Some(field.to_owned()), ..self }
    }

    pub fn at_index(self, index: usize) -> Self {
        Self { index: Some(index), ..self }
    }
}

impl std::fmt::Display for Invalid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(index) = self.index {
            write!(f, "event at index {index}: ")?;
        }
        if let Some(field) = self.field.as_ref().filter(|field| !field.is_empty()) {
            write!(f, "{field}: ")?;
        }
        f.write_str(&self.reason)
    }
}
