package poller

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

const tarHeaderBytes = 512

// upload sends the files in dir as a tar, straight from the disk. With no files it sends nothing.
func (a *attempt) upload(dir *workspace.Dir) error {
	limit := min(a.Config.MaxArtifactBytes, a.lease.MaxArtifactBytes)
	overLimit := fmt.Errorf("they are over the artifact limit of %d bytes", limit)
	// Each file costs a header too, so a million empty ones with long names cannot fill our memory.
	var files []workspace.Entry
	left := limit
	err := dir.EachFile(".", func(file workspace.Entry) error {
		if left -= int64(max(tarHeaderBytes, len(file.Path))); file.Size > left {
			return overLimit
		}
		left, files = left-file.Size, append(files, file)
		return nil
	})
	if err != nil || len(files) == 0 {
		return err
	}
	slices.SortFunc(files, func(a, b workspace.Entry) int { return strings.Compare(a.Path, b.Path) })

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
