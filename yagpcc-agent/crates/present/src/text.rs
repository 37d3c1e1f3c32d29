//! Users' text, made harmless to a terminal.

/// Whether a character must not be printed as it is. Control characters could drive the terminal, and
/// direction overrides could disguise a text.
pub fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes every unsafe character, line breaks included.
pub fn one_line(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Escapes every unsafe character but line breaks, and turns tabs into spaces.
pub fn lines(text: &str) -> String {
    text.lines().map(|line| one_line(&line.replace('\t', "    "))).collect::<Vec<_>>().join("\n")
}
