//! The program that an app's executors run.

use super::launch_variables::{DRIVER_VARIABLE, PROGRAM_VARIABLE, SECRET_VARIABLE};
use crate::loaded_object::LoadedObject;
use firesteel_protocol::mesos::CommandInfo;
use firesteel_protocol::{ProgramHash, Token, Umask, list_inherited_variables};
use std::net::SocketAddr;
use std::path::Path;
use std::{env, io};

/// The code that an executor must have loaded, and the command that starts one.
///
/// Functions are sent as offsets into the [object](LoadedObject::get_current) that contains the engine. That is an app's
/// executable, or a shared library such as an interpreter's extension module.
pub struct ExecutorProgram {
    /// The hash of that object's file. The driver rejects an executor that registers with another hash.
    pub hash: ProgramHash,
    /// The command with which an agent starts an executor.
    pub command: CommandInfo,
}

impl ExecutorProgram {
    /// Returns the program that repeats this process's command as an executor of the driver at `driver_address`.
    /// `executable_hash` identifies this process's executable among the master's uploads.
    pub fn for_current_process(
        executable_hash: ProgramHash,
        driver_address: SocketAddr,
        secret: &Token,
    ) -> io::Result<Self> {
        let code_path = get_code_path(LoadedObject::get_current().get_path());
        let is_executable = code_path == Path::new(ProgramHash::SELF_PATH);
        let hash = if is_executable { executable_hash.clone() } else { ProgramHash::from_file(code_path)? };
        let executor_variables = [
            (DRIVER_VARIABLE, driver_address.to_string()),
            (SECRET_VARIABLE, secret.reveal().into()),
            (PROGRAM_VARIABLE, format!("{} {hash}", ProgramHash::get_file_identity(code_path)?)),
        ];
        let variables = list_inherited_variables().chain(executor_variables.map(|(name, value)| (name.into(), value)));
        let arguments = env::args_os().map(|argument| argument.to_string_lossy().into()).collect();
        let command = CommandInfo {
            program: Some(executable_hash),
            umask: Umask::read_current(),
            working_directory: env::current_dir()
                .ok()
                .and_then(|directory| directory.into_os_string().into_string().ok()),
            ..CommandInfo::without_shell(env::current_exe()?.to_string_lossy().into(), arguments, variables)
        };
        Ok(Self { hash, command })
    }
}

/// Returns the hash with which this executor registers. If `program_variable` shows that the driver has hashed the same
/// file, that hash is reused.
pub(super) fn compute_program_hash(program_variable: &str) -> io::Result<String> {
    let code_path = get_code_path(LoadedObject::get_current().get_path());
    match program_variable.split_once(' ') {
        Some((file_identity, hash)) if file_identity == ProgramHash::get_file_identity(code_path)? => Ok(hash.into()),
        _ => ProgramHash::from_file(code_path).map(String::from),
    }
}

/// Returns the file that contains the object that was loaded by `library_path`. A library that was loaded from memory,
/// as the shell's is, is embedded in the executable.
fn get_code_path(library_path: Option<&Path>) -> &Path {
    library_path.filter(|path| !path.starts_with("/proc/self")).unwrap_or(Path::new(ProgramHash::SELF_PATH))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_in_the_executable_unless_a_library_file_contains_it() {
        let executable = Path::new(ProgramHash::SELF_PATH);
        assert_eq!(get_code_path(LoadedObject::get_current().get_path()), executable);
        assert_eq!(get_code_path(Some(Path::new("/proc/self/.//./fd/5"))), executable);
        assert_eq!(get_code_path(Some(Path::new("/opt/engine.so"))), Path::new("/opt/engine.so"));
    }
}
