//! Formatting that must be identical on the status page, on the command line and in an app's progress bars.

use std::fmt;

/// A duration that is displayed in a suitable unit: `12 ms`, `3.4 s`, `5 min 6 s`.
pub struct Seconds(pub f64);

impl fmt::Display for Seconds {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (seconds, whole_seconds) = (self.0.max(0.0), self.0.round() as u64);
        match seconds {
            0.0 => write!(formatter, "0 s"),
            ..0.000_95 => write!(formatter, "{:.0} µs", seconds * 1e6),
            ..0.009_95 => write!(formatter, "{:.1} ms", seconds * 1e3),
            ..0.999_5 => write!(formatter, "{:.0} ms", seconds * 1e3),
            ..9.95 => write!(formatter, "{seconds:.1} s"),
            _ => match whole_seconds {
                ..60 => write!(formatter, "{whole_seconds} s"),
                60..3600 => write!(formatter, "{} min {} s", whole_seconds / 60, whole_seconds % 60),
                3600..86_400 => write!(formatter, "{} h {} min", whole_seconds / 3600, whole_seconds / 60 % 60),
                _ => write!(formatter, "{} d {} h", whole_seconds / 86_400, whole_seconds / 3600 % 24),
            },
        }
    }
}

/// A number that is displayed with thousands separators: `100,000`.
pub struct Count(pub u64);

impl fmt::Display for Count {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            small @ ..1000 => write!(formatter, "{small}"),
            large => write!(formatter, "{},{:03}", Self(large / 1000), large % 1000),
        }
    }
}

/// Truncates `text` to `max_chars`, and replaces control characters with spaces so that it is safe to print on one line
/// of a terminal.
pub fn sanitize_text(text: &str, max_chars: usize) -> String {
    text.chars().take(max_chars).map(|character| if character.is_control() { ' ' } else { character }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_carries_into_the_next_unit() {
        let formatted =
            [-1.0, 0.000_04, 0.000_999, 0.9999, 9.99, 59.9, 3599.9, 90_000.0].map(|s| Seconds(s).to_string());
        assert_eq!(formatted, ["0 s", "40 µs", "1.0 ms", "1.0 s", "10 s", "1 min 0 s", "1 h 0 min", "1 d 1 h"]);
        assert_eq!([999, 1000, 12_003_004].map(|n| Count(n).to_string()), ["999", "1,000", "12,003,004"]);
    }
}
