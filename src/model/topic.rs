//! AMQP topic patterns: `*` stands for one word, `#` for any number of words.

pub fn matches(pattern: &str, routing_key: &str) -> bool {
    // Each event meets every subscription's patterns, and most differ from it before any wildcard.
    let is_wild = |byte: u8| matches!(byte, b'*' | b'#');
    let mut pairs = pattern.bytes().zip(routing_key.bytes());
    if pairs
        .find(|(wanted, byte)| wanted != byte || is_wild(*wanted))
        .is_some_and(|(wanted, _)| !is_wild(wanted))
    {
        return false;
    }
    let mut pattern = words(pattern);
    let mut key = words(routing_key);
    // Only the latest `#` ever needs to take another word, so there is no recursion to blow up.
    let mut latest_hash = None;
    loop {
        let wanted = pattern.next();
        if wanted == Some("#") {
            latest_hash = Some((pattern.clone(), key.clone()));
            continue;
        }
        match (wanted, key.next()) {
            (None, None) => return true,
            (Some(wanted), Some(word)) if wanted == "*" || wanted == word => {}
            _ => {
                let Some((after_hash, untaken)) = &mut latest_hash else {
                    return false;
                };
                if untaken.next().is_none() {
                    return false;
                }
                (pattern, key) = (after_hash.clone(), untaken.clone());
            }
        }
    }
}

/// The broker would take `order*` literally, and silently match nothing.
pub fn check(pattern: &str) -> Result<(), String> {
    match words(pattern).any(|word| word.len() > 1 && word.contains(['*', '#'])) {
        true => Err(format!("in {pattern:?}, `*` and `#` must be whole words, as in \"order.*\"")),
        false => Ok(()),
    }
}

/// A regular expression for Postgres, which matches a dot and the key if the pattern matches the key.
pub fn regex(pattern: &str) -> String {
    let escaped = |letter: char| match letter.is_ascii_punctuation() {
        true => format!("\\{letter}"),
        false => letter.to_string(),
    };
    let word = |word: &str| match word {
        "#" => "(?:[.].*)?".to_owned(),
        "*" => "[.][^.]*".to_owned(),
        _ => format!("[.]{}", String::from_iter(word.chars().map(escaped))),
    };
    format!("^{}$", String::from_iter(words(pattern).map(word)))
}

/// To RabbitMQ the empty key has no words, rather than one empty word.
fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split('.').skip(usize::from(text.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn wildcards_stand_for_whole_words() {
        assert!(matches("order.*", "order.created"));
        assert!(!matches("order.*", "order"));
        assert!(!matches("order.*", "order.line.added"));
        assert!(matches("order.#", "order"));
        assert!(matches("#.a.b", "a.a.a.b"));
        assert!(!matches("ord*", "order"));
        assert!(matches("#", ""));
        assert!(!matches("*", ""));
    }

    #[test]
    fn many_hashes_do_not_explode() {
        assert!(!matches(&format!("{}b", "#.a.".repeat(60)), &"a.".repeat(127)));
    }
}
