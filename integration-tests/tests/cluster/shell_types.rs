//! Every type that the user can name survives from one shell entry to the next.

use crate::harness::*;
use crate::shell::run_shell_script;

const IMPORTS: &str = "use std::{any::*, borrow::*, cell::*, collections::*, ffi::*, fs, io, net::*, num::*, ops::*, \
    path::*, pin::*, process::*, rc::Rc, sync::*, sync::atomic::*, time::*};";

/// Pairs of a type and an expression of that type.
const STD_VALUES: &[(&str, &str)] = &[
    ("AtomicBool", "AtomicBool::new(true)"),
    ("Arc<AtomicU64>", "Arc::default()"),
    ("[AtomicIsize; 2]", "Default::default()"),
    ("AtomicPtr<AtomicU8>", "Default::default()"),
    ("Mutex<HashMap<String, (AtomicI32, u8)>>", "Default::default()"),
    ("NonZeroU8", "NonZero::new(1).unwrap()"),
    ("(Wrapping<u8>, Saturating<i64>)", "Default::default()"),
    ("std::result::Result<String, std::convert::Infallible>", "\"a\".parse()"),
    ("std::result::Result<u8, TryFromIntError>", "300.try_into()"),
    ("std::vec::IntoIter<u8>", "vec![1].into_iter()"),
    ("std::array::IntoIter<u8, 1>", "[1].into_iter()"),
    ("std::iter::Peekable<std::iter::Rev<RangeInclusive<u8>>>", "(0..=1).rev().peekable()"),
    ("std::iter::Map<Range<u8>, fn(u8) -> u64>", "(0..1).map(u64::from as _)"),
    ("std::str::Split<'static, char>", "\"a b\".split(' ')"),
    ("std::str::Matches<'static, &'static str>", "\"a b\".matches(\"a\")"),
    ("std::slice::Iter<'static, u8>", "b\"a\".iter()"),
    ("(mpsc::Sender<u8>, mpsc::Receiver<u8>)", "mpsc::channel()"),
    ("mpsc::IntoIter<AtomicU8>", "mpsc::sync_channel(1).1.into_iter()"),
    ("(Condvar, RwLock<u8>, OnceLock<u8>, Weak<u8>)", "Default::default()"),
    ("MutexGuard<'static, u8>", "Box::leak(Box::new(Mutex::new(1))).lock().unwrap()"),
    ("LazyLock<u8>", "LazyLock::new(|| 1)"),
    ("Rc<RefCell<(Cell<u8>, OnceCell<u8>)>>", "Default::default()"),
    ("std::thread::JoinHandle<u8>", "std::thread::spawn(|| 1)"),
    ("io::Lines<io::BufReader<fs::File>>", "io::BufRead::lines(io::BufReader::new(fs::File::open(\"script.rs\")?))"),
    ("(io::Cursor<Vec<u8>>, io::Stderr, io::Error)", "(Default::default(), io::stderr(), io::Error::other(\"a\"))"),
    ("(io::PipeReader, io::PipeWriter)", "io::pipe()?"),
    ("(fs::ReadDir, fs::Metadata)", "(fs::read_dir(\".\")?, fs::metadata(\".\")?)"),
    ("std::os::fd::OwnedFd", "fs::File::open(\".\")?.into()"),
    ("(TcpListener, SocketAddr)", "(TcpListener::bind(\"127.0.0.1:0\")?, \"127.0.0.1:1\".parse()?)"),
    ("std::os::unix::net::UnixStream", "std::os::unix::net::UnixStream::pair()?.0"),
    ("(Command, Output, ExitCode)", "(Command::new(\"true\"), Command::new(\"true\").output()?, ExitCode::SUCCESS)"),
    ("(PathBuf, OsString, CString, &'static CStr, c_long)", "Default::default()"),
    ("(Instant, SystemTime, Duration)", "(Instant::now(), UNIX_EPOCH, Duration::ZERO)"),
    ("hash_map::Entry<'static, u8, u8>", "Box::leak(Box::new(HashMap::new())).entry(1)"),
    ("btree_map::Entry<'static, u8, u8>", "Box::leak(Box::new(BTreeMap::new())).entry(1)"),
    ("hash_map::IntoValues<u8, u8>", "HashMap::new().into_values()"),
    ("HashSet<u8, std::hash::BuildHasherDefault<std::hash::DefaultHasher>>", "Default::default()"),
    ("(VecDeque<u8>, LinkedList<u8>, BinaryHeap<std::cmp::Reverse<u8>>, BTreeSet<u8>)", "Default::default()"),
    ("std::vec::Drain<'static, u8>", "Box::leak(Box::new(vec![1])).drain(..)"),
    ("(Box<[u8]>, Arc<str>, Cow<'static, str>)", "Default::default()"),
    ("(std::alloc::System, std::alloc::Layout)", "(std::alloc::System, std::alloc::Layout::new::<u8>())"),
    ("Box<dyn Any + Send>", "Box::new(1)"),
    ("&'static (dyn std::fmt::Debug + Sync)", "&1"),
    ("Box<dyn std::error::Error + Send + Sync>", "\"a\".into()"),
    ("Box<dyn Iterator<Item = AtomicU8>>", "Box::new(std::iter::empty())"),
    ("Arc<dyn Fn(&str) -> &str + Send + Sync>", "Arc::new(str::trim)"),
    ("Box<dyn FnMut(&AtomicU8) -> &'static str>", "Box::new(|_| \"a\")"),
    ("Pin<Box<dyn Future<Output = u8>>>", "Box::pin(async { 1 })"),
    ("fn(&str) -> &'static str", "|_| \"a\""),
    ("fn(&'static str, std::fmt::Arguments) -> !", "|_, _| panic!()"),
    ("Option<unsafe extern \"C\" fn(*const c_void, ...) -> c_int>", "None"),
    ("(ControlFlow<u8>, Bound<u8>, TypeId)", "(ControlFlow::Continue(()), Bound::Unbounded, TypeId::of::<u8>())"),
    ("(StorageLevel, serde_json::Value)", "(StorageLevel::MEMORY_ONLY, serde_json::json!(1))"),
];

#[test]
fn std_types_survive_to_the_next_entry() {
    let mut definitions = String::new();
    let mut uses = String::new();
    for (index, (type_name, expression)) in STD_VALUES.iter().enumerate() {
        definitions += &format!("let value{index}: {type_name} = {expression}; ");
        uses += &format!("assert_eq!(Any::type_id(&value{index}), TypeId::of::<{type_name}>()); ");
    }
    let output = run_shell_script(&Cluster::without_daemons(), format!("{IMPORTS}\n{definitions}\n{uses}\"checked\""));
    assert_eq!(output.expect_success(), "\"checked\"\n");
}

#[test]
fn inferred_types_survive_redefinitions_without_running_statements_again() {
    let entries = "use std::sync::{Arc, atomic::*};
        let start = 40_u64; let double = |n: u64| n * 2;
        let pair = (Arc::new(AtomicU64::new(double(start))), 3); println!(\"once\"); start
        let counter = pair.0.clone(); let start = \"shadowed\"; drop(pair.0); pair.1.pow(2)
        struct AtomicU64; struct Option; counter.fetch_add(1, Ordering::SeqCst)
        let counter = vec![counter.clone(), counter];
        counter[1].load(Ordering::SeqCst)
        mod outer { mod inner { #[derive(Debug)] pub struct Hidden; } pub use inner::Hidden; }
        #[derive(Debug)] struct Limit<const N: u64, const C: char>; let both = (outer::Hidden, Limit::<{ u64::MAX }, '{'>);
        both
        counter.nothing()";
    let output = run_shell_script(&Cluster::without_daemons(), entries);
    assert_eq!(output.stdout, "once\n40\n9\n80\n81\n(Hidden, Limit)\n", "{}", output.stderr);
    assert_contains_all(&output.stderr, &["no method named `nothing`", "1 |         counter.nothing()"]);
}
