//! The file mode creation mask that an app's processes get.

use serde::{Deserialize, Serialize};

/// A umask, which is written in octal: `"022"`.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
#[serde(try_from = "String", into = "String")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = String))]
pub struct Umask(u32);

impl Umask {
    /// Reads this process's umask from `/proc`, because `umask(2)` would briefly change it for all threads.
    pub fn read_current() -> Option<Self> {
        let status = std::fs::read("/proc/self/status").ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim().to_string().try_into().ok()
    }

    /// Returns the permission bits that this umask clears.
    pub fn bits(self) -> u32 {
        self.0
    }
}

impl TryFrom<String> for Umask {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mask = u32::from_str_radix(&text, 8).ok().filter(|mask| *mask <= 0o777);
        mask.map(Self).ok_or_else(|| format!("the umask is {text:?}; give octal digits from \"000\" to \"777\""))
    }
}

impl From<Umask> for String {
    fn from(umask: Umask) -> Self {
        format!("{:03o}", umask.0)
    }
}
