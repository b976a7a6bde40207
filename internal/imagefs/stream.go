package imagefs

import (
	"bufio"
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"sync"
	"sync/atomic"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// readerFunc makes a reader of a function.
type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// readCloser gives a reader another's Close.
type readCloser struct {
	io.Reader
	close func() error
}

func (r readCloser) Close() error { return r.close() }

// verify passes r on, and ends with an error in place of io.EOF if it has another digest.
func verify(r io.Reader, want v1.Hash) io.Reader {
	hasher, err := v1.Hasher(want.Algorithm)
	if err != nil {
		return readerFunc(func([]byte) (int, error) { return 0, fmt.Errorf("bad digest: %w", err) })
	}
	return readerFunc(func(p []byte) (int, error) {
		n, err := r.Read(p)
		hasher.Write(p[:n])
		if errors.Is(err, io.EOF) {
			err = compareDigest(hasher, want)
		}
		return n, err
	})
}

func compareDigest(hasher hash.Hash, want v1.Hash) error {
	if got := hex.EncodeToString(hasher.Sum(nil)); got != want.Hex {
		return fmt.Errorf("wrong digest: got %s:%s, want %s", want.Algorithm, got, want)
	}
	return io.EOF
}

// limit passes r on, and fails with tooMuch past most bytes.
func limit(r io.Reader, most int64, tooMuch error) io.Reader {
	return limitShared(r, new(atomic.Int64), most, tooMuch)
}

// limitShared is limit for readers that count towards one total.
func limitShared(r io.Reader, total *atomic.Int64, most int64, tooMuch error) io.Reader {
	return readerFunc(func(p []byte) (int, error) {
		n, err := r.Read(p)
		if total.Add(int64(n)) > most {
			return 0, tooMuch
		}
		return n, err
	})
}

// maxZstdWindow bounds the memory that a layer can ask for. Levels up to 20 stay within it.
const maxZstdWindow = 32 << 20

// decompress goes by the first bytes, as Docker does: media types are often wrong.
func decompress(r io.Reader) (io.ReadCloser, error) {
	// The gzip decoder has a fast path for exactly this type.
	buffered := bufio.NewReaderSize(r, 64<<10)
	magic, err := buffered.Peek(4)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b}):
		return gzip.NewReader(buffered)
	case bytes.Equal(magic, []byte{0x28, 0xb5, 0x2f, 0xfd}):
		d, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow), zstd.WithDecoderLowmem(false))
		if err != nil {
			return nil, err
		}
		return d.IOReadCloser(), nil
	}
	return io.NopCloser(buffered), nil
}

const chunkSize = 256 << 10

type chunk = [chunkSize]byte

var chunkPool = sync.Pool{New: func() any { return new(chunk) }}

// pipe carries a stream from one goroutine to another. Unlike with io.Pipe the writer runs ahead, so
// both can work at once.
type pipe struct {
	chunks chan []byte
	err    error // why the stream ended; set before chunks is closed
	chunk  []byte
	offset int
}

func newPipe(bytesAhead int) *pipe {
	return &pipe{chunks: make(chan []byte, bytesAhead/chunkSize)}
}

// fill copies r into the pipe, and returns nil at its end.
func (p *pipe) fill(ctx context.Context, r io.Reader) error {
	for ctx.Err() == nil {
		buf, _ := chunkPool.Get().(*chunk)
		// Not io.ReadFull: it gives a last short read the same error as a truncated stream.
		var n int
		var err error
		for n < chunkSize && err == nil {
			var more int
			more, err = r.Read(buf[n:])
			n += more
		}
		select {
		case p.chunks <- buf[:n]:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// end makes the reader get err, or io.EOF if that is nil, after what is in the pipe.
func (p *pipe) end(err error) {
	if p.err = err; err == nil {
		p.err = io.EOF
	}
	close(p.chunks)
}

func (p *pipe) Read(buf []byte) (int, error) {
	for p.offset == len(p.chunk) {
		if p.chunk != nil {
			chunkPool.Put((*chunk)(p.chunk[:chunkSize]))
		}
		var open bool
		p.offset = 0
		if p.chunk, open = <-p.chunks; !open {
			return 0, p.err
		}
	}
	n := copy(buf, p.chunk[p.offset:])
	p.offset += n
	return n, nil
}
