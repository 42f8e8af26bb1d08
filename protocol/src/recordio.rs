//! Mesos's event streams: each record is its length in decimal, a newline, and that many bytes of JSON.

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;

/// Encodes `event` as one record. The output is ASCII, because some clients apply the byte length to decoded text.
pub fn encode(event: &impl Serialize) -> Bytes {
    let mut json = serde_json::to_string(event).expect("events have string keys");
    if !json.is_ascii() {
        let escape = |unit: u16| if unit < 128 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        json = json.encode_utf16().map(escape).collect();
    }
    format!("{}\n{json}", json.len()).into()
}

/// Removes the first record from `buffer` and returns its JSON, or returns `None` if the record is incomplete.
pub fn split_record(buffer: &mut BytesMut) -> Result<Option<BytesMut>, &'static str> {
    let Some(newline) = buffer.iter().position(|byte| !byte.is_ascii_digit()) else { return Ok(None) };
    let length = str::from_utf8(&buffer[..newline]).ok().and_then(|digits| digits.parse::<usize>().ok());
    let length = length.filter(|_| buffer[newline] == b'\n').ok_or("a record does not start with its length")?;
    if buffer.len() - (newline + 1) < length {
        return Ok(None);
    }
    buffer.advance(newline + 1);
    Ok(Some(buffer.split_to(length)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_round_trip_with_any_chunk_size() {
        let stream = [encode(&"naïve 🔥"), encode(&"two\nlines")].concat();
        assert!(stream.is_ascii());
        for chunk_size in 1..=stream.len() {
            let (mut buffer, mut records) = (BytesMut::new(), Vec::<String>::new());
            for chunk in stream.chunks(chunk_size) {
                buffer.extend_from_slice(chunk);
                while let Some(json) = split_record(&mut buffer).unwrap() {
                    records.push(serde_json::from_slice(&json).unwrap());
                }
            }
            assert_eq!(records, ["naïve 🔥", "two\nlines"]);
        }
    }
}
