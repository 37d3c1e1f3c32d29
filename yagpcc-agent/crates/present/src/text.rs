//! Users' text, made harmless to a terminal.

/// Control characters could drive the terminal, and direction overrides could disguise a text.
pub fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn one_line(text: &str) -> String {
    text.chars().flat_map(|c| if is_unsafe(c) { c.escape_default().collect() } else { vec![c] }).collect()
}

/// The text with its own line breaks and tabs, and nothing else that a terminal would act on.
pub fn lines(text: &str) -> String {
    text.lines().map(|line| one_line(&line.replace('\t', "    "))).collect::<Vec<_>>().join("\n")
}
