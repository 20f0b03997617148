//! The directory in which one store keeps the bodies that are too large for memory.
//!
//! Every process of the store inherits a lock on it. A directory that nobody has locked belongs to a
//! store that is gone, however it ended, and is removed by the next one that looks.

use std::cell::RefCell;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

const PREFIX: &str = "nchan-";
const ATTEMPTS: usize = 100;

pub struct Spool {
    path: PathBuf,
    lock: RefCell<Option<File>>,
}

fn open_directory(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
        .open(path)
}

impl Spool {
    /// Names a directory in `parent`. `id` must differ from that of any other store.
    pub fn new(parent: &Path, id: u64) -> Self {
        Self {
            path: parent.join(format!("{PREFIX}{id:016x}")),
            lock: RefCell::new(None),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the directory, and removes those of stores that are gone.
    pub fn create(&mut self) -> io::Result<()> {
        let _turn = self.remove_abandoned()?;
        // Without the turn, another store may take the directory for abandoned until it is locked.
        for _ in 0..ATTEMPTS {
            DirBuilder::new().mode(0o700).create(&self.path)?;
            let directory = match open_directory(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                result => result?,
            };
            directory.lock_shared()?;
            if self.path.exists() {
                self.lock.replace(Some(directory));
                return Ok(());
            }
        }
        Err(io::ErrorKind::NotFound.into())
    }

    /// Lets the workers' user in.
    pub fn give_to(&self, user: u32) -> io::Result<()> {
        self.lock
            .borrow()
            .as_ref()
            .map_or(Ok(()), |directory| fchown(directory, Some(user), None))
    }

    /// Ends this process's use of the directory. The last one to let go removes it.
    pub fn let_go(&self) {
        if self.lock.take().is_some() {
            let _ = self.remove_abandoned();
        }
    }

    /// Returns a lock on the parent, which keeps others from taking a new directory for an old one.
    fn remove_abandoned(&self) -> io::Result<File> {
        let parent = self.path.parent().unwrap_or(&self.path);
        let turn = File::open(parent)?;
        // Never wait: anyone who can read the parent could hold this for ever.
        if turn.try_lock().is_ok() {
            for entry in fs::read_dir(parent)? {
                let entry = entry?;
                let name = entry.file_name();
                let id = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
                let is_spool =
                    id.is_some_and(|id| id.len() == 16 && u64::from_str_radix(id, 16).is_ok());
                // The lock is kept until the directory is gone.
                if is_spool
                    && let Ok(directory) = open_directory(&entry.path())
                    && directory.try_lock().is_ok()
                {
                    // It may be another user's; then it is theirs to remove.
                    let _ = fs::remove_dir_all(entry.path());
                }
            }
        }
        Ok(turn)
    }

    fn file(&self, number: u64) -> PathBuf {
        self.path.join(number.to_string())
    }

    pub(crate) fn write(&self, number: u64, parts: &[&[u8]]) -> io::Result<()> {
        let mut file = File::create_new(self.file(number))?;
        crate::memory::crash_point();
        parts.iter().try_for_each(|part| file.write_all(part))
    }

    /// Appends the `len` bytes of a file to `out`.
    pub(crate) fn read(&self, number: u64, len: usize, out: &mut Vec<u8>) -> io::Result<()> {
        let read = File::open(self.file(number))?
            .take(len as u64)
            .read_to_end(out)?;
        if read == len {
            Ok(())
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    pub(crate) fn remove(&self, number: u64) {
        // It may never have been written, or another worker may have been quicker.
        let _ = fs::remove_file(self.file(number));
        crate::memory::crash_point();
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.let_go();
    }
}
