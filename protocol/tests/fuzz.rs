//! Property tests of this crate's parsers. `PROPTEST_CASES` sets the number of generated inputs.

use bytes::BytesMut;
use firesteel_protocol::{Cpus, ProgramHash, Size, recordio};
use proptest::collection::vec;
use proptest::{prelude::*, test_runner::RngSeed};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn fuzzed_events_round_trip_with_any_chunk_size(events in vec("(?s).{0,20}", 0..6), chunk_bytes in 1..40_usize) {
        let stream = Vec::from_iter(events.iter().flat_map(recordio::encode));
        let mut buffer = BytesMut::new();
        let mut decoded = Vec::<String>::new();
        for chunk in stream.chunks(chunk_bytes) {
            buffer.extend_from_slice(chunk);
            while let Some(record) = recordio::split_record(&mut buffer).unwrap() {
                decoded.push(serde_json::from_slice(&record)?);
            }
        }
        prop_assert_eq!((decoded, buffer.len()), (events, 0));
    }

    #[test]
    fn fuzzed_records_are_complete_incomplete_or_rejected(
        digits in "[0-9]{0,2}|[0-9]{19,22}",
        separator in "\n|\n|[^0-9]",
        body in "(?s).{0,40}",
    ) {
        let stream = format!("{digits}{separator}{body}");
        let mut buffer = BytesMut::from(stream.as_bytes());
        let record = recordio::split_record(&mut buffer);
        match digits.parse::<usize>().ok().filter(|_| separator == "\n") {
            None => prop_assert!(record.is_err()),
            Some(length) if length > body.len() => prop_assert_eq!((record, &buffer[..]), (Ok(None), stream.as_bytes())),
            Some(length) => prop_assert_eq!((&record.unwrap().unwrap()[..], &buffer[..]), body.as_bytes().split_at(length)),
        }
    }

    #[test]
    fn fuzzed_sizes_parse_to_their_bytes(quarters in 0..4096_u64, unit in "[kmgtKMGT](i?[bB])?", space in " ?") {
        let power = "kmgt".find(&unit[..1].to_lowercase()).unwrap() as u32 + 1;
        let text = format!("{}{space}{unit}", quarters as f64 / 4.0);
        prop_assert_eq!(text.parse(), Ok(Size(quarters * 1024_u64.pow(power) / 4)));
    }

    #[test]
    fn fuzzed_core_counts_round_trip_in_text_and_json(cpu_millis in 0..10_000_000_000_u64) {
        let text = format!("{}.{:03}", cpu_millis / 1000, cpu_millis % 1000);
        prop_assert_eq!(text.parse(), Ok(Cpus(cpu_millis)));
        prop_assert_eq!(Cpus(cpu_millis).to_string().parse(), Ok(Cpus(cpu_millis)));
        prop_assert_eq!(serde_json::from_str::<Cpus>(&serde_json::to_string(&Cpus(cpu_millis))?)?, Cpus(cpu_millis));
    }

    #[test]
    fn fuzzed_invalid_amounts_are_rejected_and_quoted(
        number in r"-[1-9][0-9]{0,3}|[1-9][0-9]{16,22}|inf|NaN|[0-9]\.\.[0-9]|[0-9],[0-9]|[0-9][^0-9.\sA-Za-z]",
        unit in "[kmgt](ib)?",
    ) {
        let size = format!("{number}{unit}");
        prop_assert!(size.parse::<Size>().is_err_and(|error| error.starts_with(&format!("{size:?} is not a size"))), "{}", size);
        prop_assert!(number.parse::<Cpus>().is_err_and(|error| error.starts_with(&format!("{number:?} is not"))), "{}", number);
    }

    #[test]
    fn fuzzed_hashes_are_exactly_64_hex_digits(hash in "[0-9a-f]{64}", index in 0..64_usize, other in "[A-Fg-z/.]|[^0-9a-f]|00|") {
        let parse = |text: &str| serde_json::from_value::<ProgramHash>(text.into());
        prop_assert_eq!(&parse(&hash)?.to_string(), &hash);
        let corrupted = [&hash[..index], &other, &hash[index + 1..]].concat();
        prop_assert!(parse(&corrupted).is_err(), "{}", corrupted);
    }
}
