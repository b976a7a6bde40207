package poller

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

const tarHeaderBytes = 512

// upload sends the files in dir as a tar, straight from the disk. With no files it sends nothing.
func (a *attempt) upload(dir *workspace.Dir) error {
	limit := min(a.Config.MaxArtifactBytes, a.lease.MaxArtifactBytes)
	overLimit := fmt.Errorf("they are over the artifact limit of %d bytes", limit)
	files, err := dir.Files(".")
	if err != nil || len(files) == 0 {
		return err
	}
	left := limit
	for _, file := range files {
		if left -= tarHeaderBytes; file.Size > left {
			return overLimit
		}
		left -= file.Size
	}

	// What is wrong with the files ends the tries, where what is wrong with the network does not.
	ctx, abort := context.WithCancelCause(a.wanted)
	var packing sync.WaitGroup
	defer packing.Wait()
	defer abort(nil)
	return a.lease.putArtifact(ctx, func() io.Reader {
		r, w := io.Pipe()
		packing.Go(func() {
			defer context.AfterFunc(ctx, func() { r.Close() })()
			err := dir.Tar(&limitedWriter{w, limit, overLimit}, files)
			if err != nil && !errors.Is(err, io.ErrClosedPipe) {
				abort(err)
			}
			w.CloseWithError(err)
		})
		return r
	})
}

// limitedWriter catches the archive whose padding takes it over the limit.
type limitedWriter struct {
	w    io.Writer
	left int64
	err  error
}

func (l *limitedWriter) Write(p []byte) (int, error) {
	if l.left -= int64(len(p)); l.left < 0 {
		return 0, l.err
	}
	return l.w.Write(p)
}
