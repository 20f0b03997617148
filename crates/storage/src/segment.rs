//! A segment: a file of frames, to which one process appends.
//!
//! That process holds a lock on it. Once the lock is gone the segment is *sealed*, and never changes.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;

use crate::frame::{Frame, Invalid, decode, sign};
use crate::record::Record;

/// The most bytes that a segment grows to, but for its last record.
pub const MAX_SIZE: u64 = 4 << 20;

/// Options for any file of the directory. The master may be root, and the workers own the directory,
/// so a link is not followed and a pipe is not waited for.
pub fn private() -> OpenOptions {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let mut options = OpenOptions::new();
    options.read(true).mode(0o600);
    options.custom_flags(flags.bits() as i32);
    options
}

/// Opens a file for writing, and makes it if it is not there.
pub fn open_or_create(path: &Path) -> io::Result<File> {
    let file = private().write(true).create(true).open(path)?;
    match file.metadata()?.nlink() {
        2.. => Err(io::Error::other("a file of the directory has a hard link")),
        _ => Ok(file),
    }
}

/// `None` in place of the error that a file is gone, as compaction may remove one at any time.
pub fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Returns whether it has got the file's exclusive lock.
pub fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// A segment's name is this random number in hexadecimal, and `.log`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId(pub u64);

impl SegmentId {
    pub fn random() -> io::Result<Self> {
        getrandom::u64().map(Self).map_err(io::Error::other)
    }

    pub fn salt(self) -> u32 {
        self.0 as u32
    }

    pub fn path(self, directory: &Path) -> PathBuf {
        directory.join(format!("{:016x}.log", self.0))
    }

    pub fn open(self, directory: &Path) -> io::Result<File> {
        private().open(self.path(directory))
    }

    fn parse(name: &str) -> Option<Self> {
        let digits = name.strip_suffix(".log")?;
        let id = u64::from_str_radix(digits, 16).ok()?;
        (format!("{id:016x}") == digits).then_some(Self(id))
    }
}

pub fn list(directory: &Path) -> io::Result<Vec<(SegmentId, fs::Metadata)>> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if let Some(id) = entry.file_name().to_str().and_then(SegmentId::parse)
            && let Some(metadata) = unless_gone(entry.metadata())?
        {
            segments.push((id, metadata));
        }
    }
    Ok(segments)
}

/// Flushes the segments that are `wanted`, whoever wrote them, and their names.
pub fn flush_all(
    directory: &Path,
    wanted: impl Fn(SegmentId, &fs::Metadata) -> bool,
) -> io::Result<()> {
    for (id, _) in list(directory)?.iter().filter(|it| wanted(it.0, &it.1)) {
        unless_gone(id.open(directory))?.map_or(Ok(()), |file| file.sync_data())?;
    }
    File::open(directory)?.sync_all()
}

/// Writes the records that `produce` passes on to new segments, and flushes them.
pub fn add(
    directory: &Path,
    produce: impl FnOnce(&mut dyn FnMut(&Record<'_>) -> io::Result<()>) -> io::Result<()>,
) -> io::Result<()> {
    let (mut segment, mut frame) = (Appender::create(directory)?, Vec::new());
    produce(&mut |record| {
        if segment.len >= MAX_SIZE {
            segment = Appender::create(directory)?;
        }
        frame.clear();
        record.encode_unsigned(&mut frame);
        segment.append(&mut frame)
    })?;
    flush_all(directory, |_, _| true)
}

/// A segment that this process appends to.
pub struct Appender {
    pub file: Arc<File>,
    pub len: u64,
    salt: u32,
}

impl Appender {
    pub fn create(directory: &Path) -> io::Result<Self> {
        // It gets its name only once it is locked, or it could be taken for sealed.
        let id = SegmentId::random()?;
        let (path, new) = (id.path(directory), id.path(directory).with_extension("new"));
        let file = private().write(true).create_new(true).open(&new)?;
        if let Err(error) = file.lock().and_then(|()| fs::rename(&new, path)) {
            let _ = fs::remove_file(new);
            return Err(error);
        }
        Ok(Self {
            file: Arc::new(file),
            len: 0,
            salt: id.salt(),
        })
    }

    /// Writes one frame, of any salt.
    pub fn append(&mut self, frame: &mut [u8]) -> io::Result<()> {
        sign(self.salt, frame);
        if let Err(error) = self.file.write_all_at(frame, self.len) {
            // If this fails too, the part that was written is a torn tail.
            let _ = self.file.set_len(self.len);
            return Err(error);
        }
        self.len += frame.len() as u64;
        Ok(())
    }
}

/// Bytes of a segment that are no frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage {
    pub offset: usize,
    pub len: usize,
    /// The stamp of the next frame. Without one, this is a torn tail.
    pub next_stamp: Option<u64>,
}

/// Passes each intact frame to `visit` with its offset, and returns what lies between them. The
/// error is the version of a frame that this release cannot read.
pub fn scan<'a>(
    salt: u32,
    bytes: &'a [u8],
    mut visit: impl FnMut(usize, Frame<'a>),
) -> Result<Vec<Damage>, u8> {
    let (mut damage, mut intact, mut offset) = (Vec::new(), 0, 0);
    let mut note = |start: usize, end: usize, next_stamp| {
        damage.extend((start < end).then(|| Damage {
            offset: start,
            len: end - start,
            next_stamp,
        }));
    };
    while offset < bytes.len() {
        match decode(salt, &bytes[offset..]) {
            Ok(frame) => {
                note(intact, offset, Some(frame.stamp));
                visit(offset, frame);
                offset += frame.len;
                intact = offset;
            }
            Err(Invalid::Version(version)) => return Err(version),
            Err(Invalid::Damaged | Invalid::Incomplete) => offset += 1,
        }
    }
    note(intact, bytes.len(), None);
    Ok(damage)
}
