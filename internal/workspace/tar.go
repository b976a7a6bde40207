package workspace

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"time"
)

// Tar writes the files as an archive, each under its Path and with the Size that it was listed with.
// It fails if one has gone or shrunk since, so that a damaged archive never looks whole.
func (d *Dir) Tar(w io.Writer, files []Entry) error {
	buffered := bufio.NewWriterSize(w, 128<<10)
	archive := tar.NewWriter(buffered)
	buffer := make([]byte, 128<<10)
	for _, entry := range files {
		if err := d.addToTar(archive, entry, buffer); err != nil {
			return err
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

func (d *Dir) addToTar(archive *tar.Writer, entry Entry, buffer []byte) (err error) {
	file, err := d.openRegular(entry.Path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	// The GNU format stores any name byte for byte, where PAX would declare it to be UTF-8.
	err = archive.WriteHeader(&tar.Header{
		Typeflag: tar.TypeReg, Format: tar.FormatGNU, Name: entry.Path, Size: entry.Size,
		Mode: int64(entry.Mode | 0o600), ModTime: entry.Modified.Truncate(time.Second),
	})
	if err != nil {
		return err
	}
	n, err := io.CopyBuffer(archive, io.LimitReader(file, entry.Size), buffer)
	if err == nil && n < entry.Size {
		return fmt.Errorf("%q shrank while it was archived", entry.Path)
	}
	return err
}
