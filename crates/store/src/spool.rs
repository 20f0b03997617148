//! A store's files: a directory for the bodies that are too large for memory, and the second of the
//! latest id, which the next store reads.
//!
//! Every process of a store inherits a lock on one byte of the parent directory, whose offset is the
//! store's id. A directory whose byte nobody has locked belongs to a store that is gone, however it
//! ended, and the next store removes it. The lock is on the parent so that it still counts after a
//! cleaner has removed the directory, and a worker has made it anew.

use std::cell::{Cell, RefCell};
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::Hasher;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use siphasher::sip::SipHasher13;

const PREFIX: &str = "nchan-";
/// Starts the name of a directory whose time is the second of a server's latest id.
const CLOCK: &str = "nchan-clock-";

pub struct Spool {
    parent: PathBuf,
    id: u64,
    path: PathBuf,
    /// An empty directory, whose time of modification is the second of the latest id.
    clock: Option<PathBuf>,
    /// The parent and the directory, open and locked.
    locks: RefCell<Vec<File>>,
    /// The master's process id, and the user that gets the files which it writes.
    user: Cell<Option<(u32, u32)>>,
}

fn open_directory(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
        .open(path)
}

/// Makes it first if it is not there.
fn open_private_directory(path: &Path) -> io::Result<File> {
    open_directory(path).or_else(|_| {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        open_directory(path)
    })
}

/// Runs a command of `fcntl` on the store's byte of `parent`, and returns the resulting lock's kind.
fn lock_byte(parent: &File, id: u64, command: i32, kind: i32) -> io::Result<i32> {
    // SAFETY: a `flock` is plain numbers, and `fcntl` uses it only during the call.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        lock.l_type = kind as _;
        lock.l_start = (id % libc::off_t::MAX as u64) as _;
        lock.l_len = 1;
        match libc::fcntl(parent.as_raw_fd(), command, &raw mut lock) {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock.l_type.into()),
        }
    }
}

impl Spool {
    /// Names a directory in `parent`. `id` must differ from that of any other store.
    pub fn new(parent: &Path, id: u64) -> Self {
        Self {
            parent: parent.into(),
            id,
            path: parent.join(format!("{PREFIX}{id:016x}")),
            clock: None,
            locks: RefCell::default(),
            user: Cell::new(None),
        }
    }

    /// Keeps the second of the latest id for the next store of the same `server`: a name that tells
    /// it from others with the same parent, such as the path of its configuration.
    pub fn of_server(mut self, server: &[u8]) -> Self {
        let mut hasher = SipHasher13::new();
        hasher.write(server);
        let name = format!("{CLOCK}{:016x}", hasher.finish());
        self.clock = Some(self.parent.join(name));
        self
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the directory, and removes those of stores that are gone.
    pub fn create(&mut self) -> io::Result<()> {
        self.restore()?;
        self.remove_abandoned()
    }

    /// Makes the directory unless it is there, and locks it.
    pub fn restore(&self) -> io::Result<()> {
        fs::create_dir_all(&self.parent)?;
        // The lock comes first, so that no other store finds the directory without it.
        let parent = File::open(&self.parent)?;
        lock_byte(&parent, self.id, libc::F_OFD_SETLK, libc::F_RDLCK)?;
        // systemd-tmpfiles leaves a directory alone while it has this kind of lock.
        let directory = open_private_directory(&self.path)?;
        let _ = directory.try_lock_shared();
        self.locks.replace(vec![parent, directory]);
        Ok(())
    }

    /// Lets the workers' user in, and gives it the files that the master writes from now on.
    pub fn give_to(&self, user: u32) -> io::Result<()> {
        self.user.set(Some((std::process::id(), user)));
        let directories = [Some(&self.path), self.clock.as_ref()].into_iter();
        let mut directories = directories.filter_map(|path| open_directory(path?).ok());
        directories.try_for_each(|directory| fchown(directory, Some(user), None))
    }

    /// Ends this process's use of the directory. The last one to let go removes it.
    pub fn release(&self) {
        if !self.locks.take().is_empty() {
            let _ = self.remove_abandoned();
        }
    }

    fn remove_abandoned(&self) -> io::Result<()> {
        let parent = File::open(&self.parent)?;
        for entry in fs::read_dir(&self.parent)? {
            let entry = entry?;
            let name = entry.file_name();
            let id = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
            if let Some(id) = id.filter(|id| id.len() == 16)
                && let Ok(id) = u64::from_str_radix(id, 16)
                && lock_byte(&parent, id, libc::F_OFD_GETLK, libc::F_WRLCK)? == libc::F_UNLCK
                && let Ok(directory) = open_directory(&entry.path())
                && directory.try_lock().is_ok()
            {
                // It may be another user's; then it is theirs to remove.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(())
    }

    /// Where no store has left its second, as in a new container, the last one may have given ids in
    /// this very second. So this then blocks until the next.
    pub fn outwait_unknown_store(&self) {
        let mut entries = fs::read_dir(&self.parent).into_iter().flatten().flatten();
        if !entries.any(|it| it.file_name().to_string_lossy().starts_with(CLOCK)) {
            let now = UNIX_EPOCH.elapsed().unwrap_or_default();
            std::thread::sleep(Duration::from_secs(now.as_secs() + 1) - now);
            self.save_second(now.as_secs() as u32);
        }
    }

    pub(crate) fn saved_second(&self) -> Option<u32> {
        let time = fs::symlink_metadata(self.clock.as_ref()?).ok()?.modified();
        let seconds = time.ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs();
        seconds.try_into().ok()
    }

    /// A failure is no reason to refuse messages. It matters only if the next store starts within
    /// this second.
    #[cold]
    pub(crate) fn save_second(&self, second: u32) {
        if let Some(path) = &self.clock {
            let time = UNIX_EPOCH + Duration::from_secs(second.into());
            let _ = open_private_directory(path).and_then(|clock| clock.set_modified(time));
        }
    }

    fn file(&self, number: u64) -> PathBuf {
        self.path.join(number.to_string())
    }

    /// Makes the file, or overwrites it in place.
    pub(crate) fn write(&self, number: u64, parts: &[&[u8]]) -> io::Result<()> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false);
        options.custom_flags(libc::O_NOFOLLOW);
        let user = self.user.get().filter(|it| it.0 == std::process::id());
        if user.is_some() {
            // The master is root, and the workers' user may have linked any file to this name.
            let _ = fs::remove_file(self.file(number));
            options.create_new(true);
        }
        let mut file = match options.open(self.file(number)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.restore()?;
                options.open(self.file(number))?
            }
            result => result?,
        };
        let len = parts.iter().map(|part| part.len() as u64).sum();
        if file.metadata()?.len() > len {
            file.set_len(len)?;
        }
        crate::memory::crash_point();
        if let Some((_, user)) = user {
            fchown(&file, Some(user), None)?;
        }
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
            Err(ErrorKind::UnexpectedEof.into())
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
        self.release();
    }
}
