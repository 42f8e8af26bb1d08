use super::*;
use proptest::{prelude::*, test_runner::RngSeed};
use serde::Deserialize;
use std::{collections::BTreeMap, fmt::Debug, net::IpAddr};

fn assert_round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(decode::<T>(&encode(&value).unwrap()).unwrap(), value);
}

#[derive(Serialize, Deserialize, PartialEq, Debug, Clone)]
enum Shape {
    Dot,
    Circle(f32),
    Line(i8, i16),
    Named { name: String, closed: bool },
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
#[serde(untagged)]
enum Untagged {
    Address { ip: IpAddr },
    Host { name: String, shape: Shape },
    Number(u16),
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
#[serde(tag = "kind")]
enum Internal {
    Start,
    Move { by: Option<Option<i32>> },
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
struct Flattened {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    shape: Shape,
    #[serde(flatten)]
    rest: BTreeMap<String, serde_json::Value>,
}

#[test]
fn serde_data_model_round_trips() {
    assert_round_trip((
        (),
        true,
        'é',
        '🔥',
        u128::MAX,
        i64::MIN,
        f64::MIN_POSITIVE,
        bytes::Bytes::from_static(b"\xff\0"),
    ));
    assert_round_trip([None, Some(None), Some(Some(()))]);
    assert_round_trip(vec![
        Shape::Dot,
        Shape::Circle(1.5),
        Shape::Line(-1, 2),
        Shape::Named { name: "n".into(), closed: true },
    ]);
    assert_round_trip(BTreeMap::from([((1, 2), "x".repeat(255)), ((3, 4), "y".repeat(254))]));
}

#[test]
fn self_describing_types_round_trip() {
    assert_round_trip(serde_json::json!({"a": [1, -2, 0.5, null, "s"], "b": {"c": true}}));
    assert_round_trip([Untagged::Address { ip: [127, 0, 0, 1].into() }, Untagged::Number(7)]);
    assert_round_trip(
        [Shape::Dot, Shape::Line(1, 2), Shape::Circle(0.0)].map(|shape| Untagged::Host { name: "h".into(), shape }),
    );
    assert_round_trip([Internal::Start, Internal::Move { by: Some(None) }]);
    let rest = BTreeMap::from([("extra".to_string(), 3.into())]);
    assert_round_trip([None, Some("n".to_string())].map(|note| Flattened {
        note,
        shape: Shape::Dot,
        rest: rest.clone(),
    }));
}

#[test]
fn field_name_is_written_once_per_stream() {
    let bytes = encode(&vec![Shape::Named { name: String::new(), closed: false }; 10]).unwrap();
    assert_eq!(bytes.windows(6).filter(|window| window == b"closed").count(), 1);
}

#[test]
fn tuple_length_mismatch_is_rejected() {
    assert!(decode::<Vec<(u8,)>>(&encode(&[(1_u8, (2_u8,)), (3, (4,))]).unwrap()).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn values_round_trip_and_truncations_are_rejected(value: (Vec<(String, Option<i64>)>, BTreeMap<u16, char>), length: usize) {
        let bytes = encode(&value).unwrap();
        prop_assert!(decode::<(Vec<(String, Option<i64>)>, BTreeMap<u16, char>)>(&bytes[..length % bytes.len()]).is_err());
        assert_round_trip(value);
    }
}

#[test]
fn excessive_nesting_is_rejected() {
    let error = decode::<serde::de::IgnoredAny>(&[tag::SOME; 100_000]).unwrap_err();
    assert!(error.to_string().contains("nested"), "{error}");
}

/// Decodes `bytes` as each type that is read from a peer or a disk. No decoder may panic.
fn decode_as_all_types(bytes: &[u8]) {
    use crate::messages::{FromExecutor, RegisterExecutor, ToExecutor};
    let _ = (decode::<serde_json::Value>(bytes), decode::<serde::de::IgnoredAny>(bytes));
    let _ = (decode::<Vec<Flattened>>(bytes), decode::<Vec<Untagged>>(bytes), decode::<Vec<Shape>>(bytes));
    let _ = (decode::<ToExecutor>(bytes), decode::<FromExecutor>(bytes), decode::<RegisterExecutor>(bytes));
    let _ = decode::<crate::network::FetchRequest>(bytes);
}

fn create_valid_inputs() -> Vec<Vec<u8>> {
    use crate::messages::*;
    let (block, peer) = (BlockId(RddId(1), 2), BlockManagerId::without_address(ExecutorId(3)));
    let (cached, splits) = (vec![CachedInput { block, checksum: 4, location: peer }], vec![(block, "split".into())]);
    let task = Task { id: TaskId(1), stage: StageId(2), partition: 3, attempt: 0, cached_inputs: cached, splits };
    let report = TaskStatusUpdate {
        task: task.id,
        outcome: Err(Failure::Fatal("reason".into())),
        metrics: TaskMetrics::default(),
    };
    let flattened =
        Flattened { note: Some("n".into()), shape: Shape::Line(1, 2), rest: [("x".into(), 0.5.into())].into() };
    let inputs = [
        encode(&ToExecutor::LaunchTask(task)),
        encode(&FromExecutor::TaskFinished(report)),
        encode(&vec![flattened]),
        encode(&vec![Shape::Named { name: "é".repeat(200), closed: true }, Shape::Dot]),
        encode(&serde_json::json!([{"a": [1, -2, 0.5, null, 'c']}])),
    ];
    inputs.into_iter().map(Result::unwrap).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn fuzzed_bytes_never_panic_a_decoder(random_bytes: Vec<u8>, edits: Vec<(usize, u8, u8)>) {
        decode_as_all_types(&Vec::from_iter(random_bytes.iter().map(|byte| if byte % 4 == 0 { *byte } else { byte % 24 })));
        for mut bytes in create_valid_inputs() {
            for &(offset, byte, kind) in edits.iter().take(4) {
                let offset = offset % bytes.len();
                match kind % 4 {
                    0 => bytes[offset] = byte,
                    1 => bytes.insert(offset, byte % 24),
                    2 => drop(bytes.splice(offset..offset, [LONG_LENGTH_MARKER; 9])),
                    _ => bytes.truncate(offset + 1),
                }
                decode_as_all_types(&bytes);
            }
        }
    }
}

#[test]
fn primitive_decoder_stops_at_the_first_type_mismatch() {
    let mut encoder = Encoder::default();
    (0..3_u32).for_each(|n| encoder.push(&(n, [0.5, -1.0], ())).unwrap());
    encoder.push(&(3_u8, [2.0, 3.0], ())).unwrap();
    let (mut decoder, mut values) = (Decoder::new(encoder.bytes()), Vec::<(u32, [f64; 2], ())>::new());
    decoder.decode_primitives(&mut values, 2);
    assert_eq!(values, [(0, [0.5, -1.0], ()), (1, [0.5, -1.0], ())]);
    decoder.decode_primitives(&mut values, 9);
    assert_eq!((values.len(), decoder.decode_next::<(u32, [f64; 2], ())>().unwrap()), (3, (3, [2.0, 3.0], ())));
}

#[test]
fn primitive_and_full_encoders_write_the_same_bytes() {
    fn assert_same_encoding(record: impl Serialize) {
        let (mut fast, mut full) = (Encoder::default(), Encoder::default());
        for _ in 0..100 {
            let start = full.bytes().len();
            full.push(&record).unwrap();
            assert_eq!(fast.push_record(&record).unwrap(), full.bytes().len() - start);
        }
        assert_eq!(fast.bytes(), full.bytes());
    }
    assert_same_encoding((7_u32, -0.5));
    assert_same_encoding((-1_i8, (2_u16, ()), 3_i64, 0.25_f32));
    assert_same_encoding([u64::MAX; 3]);
    // These records overflow the fixed-size buffer, or have a non-primitive field after a primitive one.
    assert_same_encoding([9_u8; 24]);
    assert_same_encoding((1_u32, Some('c'), true));
    assert_same_encoding((1_u32, 2_u128));
}
