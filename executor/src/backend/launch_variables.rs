//! The environment variables that make a process an executor.
//!
//! They are removed from the environment before `main` runs. A child process would otherwise inherit the app's
//! secret, and if it were a Firesteel program it would register as this executor.

use firesteel_protocol::mesos::executor::Environment;
use std::{env, fs};

/// The variable that makes a program an executor. It holds the driver's address.
pub(super) const DRIVER_VARIABLE: &str = "FIRESTEEL_DRIVER";
/// The variable with the secret that an app's processes share.
pub(super) const SECRET_VARIABLE: &str = "FIRESTEEL_APP_SECRET";
/// The variable with the identity and the hash of the file that contains the driver's code.
pub(super) const PROGRAM_VARIABLE: &str = "FIRESTEEL_PROGRAM";

pub(crate) struct LaunchVariables {
    pub driver_address: String,
    pub secret: Option<String>,
    pub known_program: String,
    pub mesos_environment: Result<Environment, String>,
}

/// Returns the values that this process was started with, if it was started as an executor.
///
/// They come from the kernel's copy of the initial environment, which still has the removed variables. This also works
/// in a library that is loaded after another copy of this module has removed them, as in the shell.
pub(crate) fn read_launch_variables() -> Option<LaunchVariables> {
    // The reference keeps the linker from dropping the constructor.
    std::hint::black_box(&CONSTRUCTOR);
    let environment = fs::read("/proc/self/environ").ok()?;
    let get_variable = |name: &str| {
        let mut entries = environment.split(|byte| *byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).into_owned())
    };
    Some(LaunchVariables {
        driver_address: get_variable(DRIVER_VARIABLE)?,
        secret: get_variable(SECRET_VARIABLE),
        known_program: get_variable(PROGRAM_VARIABLE).unwrap_or_default(),
        mesos_environment: Environment::parse(get_variable),
    })
}

// SAFETY: the loader calls each entry of this section once, as a C function, and `remove_variables` is one.
#[expect(unsafe_code, reason = "only code that runs before `main` can change the environment safely")]
#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: extern "C" fn() = remove_variables;

#[expect(unsafe_code, reason = "it changes the environment")]
extern "C" fn remove_variables() {
    if env::var_os(DRIVER_VARIABLE).is_none() {
        return;
    }
    for name in [DRIVER_VARIABLE, SECRET_VARIABLE, PROGRAM_VARIABLE, Environment::TOKEN] {
        // SAFETY: `main` has not started, so no other thread reads the environment. A copy of this function in a
        // library that is loaded later finds no `DRIVER_VARIABLE`, and returns above.
        unsafe { env::remove_var(name) };
    }
}
