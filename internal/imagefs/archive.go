package imagefs

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// archive is a saved image's files: a directory, or a tar file that is read in place.
type archive struct {
	dir  *os.Root
	file *os.File
	// members and links describe the tar file.
	members map[string]*io.SectionReader
	links   map[string]string
}

func (s *Store) openArchive(ctx context.Context, work *staging, name string) (*archive, error) {
	file := os.Stdin
	if name != "-" {
		var err error
		if file, err = os.Open(name); err != nil {
			return nil, err
		}
	}
	if info, err := file.Stat(); err == nil && info.IsDir() {
		dir, err := os.OpenRoot(name)
		return &archive{dir: dir}, errors.Join(err, file.Close())
	}
	a := &archive{file: file}
	if a.index() == nil {
		return a, nil
	}
	// It is compressed or a pipe, and its members are needed out of order.
	defer func() { _ = file.Close() }()
	_, _ = file.Seek(0, io.SeekStart)
	var err error
	if a.file, err = os.Create(work.path("archive.tar")); err != nil {
		return nil, err
	}
	if err = s.spool(ctx, a.file, file); err == nil {
		err = a.index()
	}
	if err != nil {
		a.close()
		return nil, err
	}
	return a, nil
}

func (s *Store) spool(ctx context.Context, to *os.File, from io.Reader) error {
	plain, err := decompress(from)
	if err != nil {
		return err
	}
	defer func() { _ = plain.Close() }()
	disk := s.newBudget(to.Name())
	bounded := limit(plain, s.opts.MaxImageBytes, overMaxBytes(s.opts.MaxImageBytes))
	_, err = io.Copy(to, readerFunc(func(p []byte) (int, error) {
		if err := errors.Join(ctx.Err(), disk.keepReserve(int64(len(p)))); err != nil {
			return 0, err
		}
		return bounded.Read(p)
	}))
	return err
}

// index notes where each member of the tar file lies.
func (a *archive) index() error {
	if _, err := a.file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	a.members, a.links = map[string]*io.SectionReader{}, map[string]string{}
	for r := tar.NewReader(a.file); ; {
		hdr, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%w: %w", errBadTar, err)
		}
		name := path.Join("/", hdr.Name)
		switch hdr.Typeflag {
		case tar.TypeSymlink: // how docker save stores a layer that occurs twice
			a.links[name] = path.Join(path.Dir(name), hdr.Linkname)
		case tar.TypeLink:
			a.links[name] = path.Join("/", hdr.Linkname)
		case tar.TypeReg:
			offset, err := a.file.Seek(0, io.SeekCurrent)
			if err != nil {
				return err
			}
			a.members[name] = io.NewSectionReader(a.file, offset, hdr.Size)
		}
	}
}

func (a *archive) close() {
	if a.dir != nil {
		_ = a.dir.Close()
	} else {
		_ = a.file.Close()
	}
}

// open returns a member and its size.
func (a *archive) open(name string) (io.ReadCloser, int64, error) {
	if a.dir != nil {
		info, err := a.dir.Stat(name)
		if err != nil {
			return nil, 0, err
		}
		file, err := a.dir.Open(name)
		return file, info.Size(), err
	}
	clean := path.Join("/", name)
	if target, ok := a.links[clean]; ok {
		clean = target
	}
	member := a.members[clean]
	if member == nil {
		return nil, 0, fmt.Errorf("%.200q: %w", name, fs.ErrNotExist)
	}
	return io.NopCloser(io.NewSectionReader(member, 0, member.Size())), member.Size(), nil
}

func (a *archive) read(name, digest string) ([]byte, error) {
	member, _, err := a.open(name)
	if err != nil {
		return nil, err
	}
	return readDocument(member, digest)
}

func (a *archive) manifest(_ context.Context, digest string) ([]byte, error) {
	hash, err := v1.NewHash(digest)
	if err != nil {
		return nil, err
	}
	return a.read(blobPath(hash), digest)
}

func (a *archive) blob(_ context.Context, digest v1.Hash) (io.ReadCloser, error) {
	member, _, err := a.open(blobPath(digest))
	return member, err
}

func blobPath(digest v1.Hash) string { return path.Join("blobs", digest.Algorithm, digest.Hex) }
