//! Replacing and opening checkpoint files.

use std::fs::{File, Metadata};
use std::io::{BufReader, BufWriter, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::{Error, Result, ensure, error};

/// The number of symbolic links that Linux follows in one path.
const MAX_LINK_COUNT: usize = 40;

/// Calls `write` to fill and flush a temporary file beside `path`, and renames it.
pub fn save(path: &Path, write: &mut dyn FnMut(&mut dyn Write) -> Result<()>) -> Result<()> {
    replace(path, write).map_err(|cause| cause.with_context(format_args!("cannot save {path:?}")))
}

fn replace(path: &Path, write: &mut dyn FnMut(&mut dyn Write) -> Result<()>) -> Result<()> {
    let path = follow_links(path)?;
    let existing = open_existing(&path)?;
    let directory = path.parent().ok_or_else(|| error!(Io, "it has no parent directory"))?;
    let mut options = File::options();
    options.read(true).write(true).create_new(true);
    // A file that replaces another stays private until it has that one's owner and permissions.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, if existing.is_some() { 0o600 } else { 0o666 });
    let mut file = (tempfile::Builder::new().prefix(".nystep-").suffix(".tmp"))
        .make_in(directory, |temporary_path| options.open(temporary_path))
        .map_err(io_error)?;
    write(&mut BufWriter::new(file.as_file()))?;
    if let Some(old) = existing {
        let metadata = old.metadata().map_err(io_error)?;
        if copy_owner(&metadata, file.as_file()).is_err() {
            return overwrite_in_place(file, old);
        }
        file.as_file().set_permissions(metadata.permissions()).map_err(io_error)?;
    }
    file.as_file().sync_all().map_err(io_error)?;
    // On Windows, `NamedTempFile::persist` fails on a path over 260 characters, or while the target has a reader.
    std::fs::rename(file.path(), &path).map_err(io_error)?;
    file.disable_cleanup(true);
    // This makes the rename itself durable. Not every file system can, and the file is in place either way.
    drop(File::open(directory).and_then(|directory| directory.sync_all()));
    Ok(())
}

/// The absolute path that a write to `path` would reach, whether or not a file exists there.
fn follow_links(path: &Path) -> Result<PathBuf> {
    // The system resolves it first, so that its errors apply: a loop, or a link that it does not permit following.
    if let Err(cause) = path.metadata()
        && cause.kind() != ErrorKind::NotFound
    {
        return Err(io_error(cause));
    }
    let mut path = std::path::absolute(path).map_err(io_error)?;
    for _ in 0..=MAX_LINK_COUNT {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(error!(Io, "it is a chain of more than {MAX_LINK_COUNT} symbolic links"))
}

/// Opens the file at `path` for writing, if there is one. A rename alone would ignore its permissions.
fn open_existing(path: &Path) -> Result<Option<File>> {
    let Ok(metadata) = path.metadata() else { return Ok(None) };
    ensure!(metadata.is_file(), Io, "it exists and is not a regular file");
    match File::options().write(true).open(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some).map_err(io_error),
    }
}

#[cfg(unix)]
fn copy_owner(source: &Metadata, target: &File) -> std::io::Result<()> {
    use std::os::unix::fs::{MetadataExt, fchown};
    let current = target.metadata()?;
    if (current.uid(), current.gid()) == (source.uid(), source.gid()) {
        return Ok(());
    }
    fchown(target, Some(source.uid()), Some(source.gid()))
}

#[cfg(not(unix))]
fn copy_owner(_source: &Metadata, _target: &File) -> std::io::Result<()> {
    Ok(())
}

/// The only way to keep an owner that this process may not assign. `source` is a complete checkpoint on disk until
/// `target` is one.
fn overwrite_in_place(mut source: NamedTempFile, mut target: File) -> Result<()> {
    source.as_file().sync_all().and_then(|()| source.rewind()).map_err(io_error)?;
    let copied = std::io::copy(source.as_file_mut(), &mut target);
    copied.and_then(|len| target.set_len(len)).and_then(|()| target.sync_all()).map_err(|cause| {
        source.disable_cleanup(true);
        error!(Io, "{cause}; the file is incomplete, and the new checkpoint is in {:?}", source.path())
    })
}

/// Calls `read` with the file and its length.
pub fn load(path: &Path, read: &mut dyn FnMut(&mut dyn Read, u64) -> Result<()>) -> Result<()> {
    // The length first: opening a pipe would wait for a writer.
    let opened = path.metadata().and_then(|metadata| match metadata.is_file() {
        true => File::open(path).and_then(|file| Ok((file.metadata()?.len(), file))),
        false => Err(std::io::Error::other("it is not a regular file")),
    });
    (opened.map_err(io_error))
        .and_then(|(len, file)| read(&mut BufReader::new(file), len))
        .map_err(|cause| cause.with_context(format_args!("cannot load {path:?}")))
}

pub fn io_error(cause: std::io::Error) -> Error {
    error!(Io, "{cause}")
}
