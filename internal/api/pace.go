package api

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"time"
)

// A client is cut off for stalling, never for how long a command or a transfer takes.

type pacedListener struct {
	net.Listener
	patience time.Duration
}

func (l pacedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &pacedConn{conn, l.patience}, nil
}

// pacedConn fails a write once the client has taken nothing for the whole of patience.
type pacedConn struct {
	net.Conn
	patience time.Duration
}

// persist repeats send for as long as it times out after some progress.
func (c *pacedConn) persist(send func(done int64) (int64, error)) (done int64, err error) {
	for {
		if err := c.SetWriteDeadline(time.Now().Add(c.patience)); err != nil {
			return done, err
		}
		n, err := send(done)
		if done += n; n == 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
			return done, err
		}
	}
}

func (c *pacedConn) Write(p []byte) (int, error) {
	n, err := c.persist(func(done int64) (int64, error) {
		n, err := c.Conn.Write(p[done:])
		return int64(n), err
	})
	return int(n), err
}

// ReadFrom keeps sendfile for downloads, which net/http passes as a limited file.
func (c *pacedConn) ReadFrom(source io.Reader) (int64, error) {
	tcp, isTCP := c.Conn.(*net.TCPConn)
	if limited, ok := source.(*io.LimitedReader); ok && isTCP {
		if file, ok := limited.R.(*os.File); ok {
			return c.sendFile(tcp, file, limited.N)
		}
	}
	return io.Copy(struct{ io.Writer }{c}, source)
}

func (c *pacedConn) sendFile(tcp *net.TCPConn, file *os.File, size int64) (int64, error) {
	start, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return 0, err
	}
	return c.persist(func(done int64) (int64, error) {
		// Where sendfile is not to be had, a copy that timed out has read more than it wrote.
		if _, err := file.Seek(start+done, io.SeekStart); err != nil {
			return 0, err
		}
		return tcp.ReadFrom(io.LimitReader(file, size-done))
	})
}

type connKey struct{}

func withConn(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return context.WithValue(ctx, connKey{}, conn)
}

// connOf is the connection beneath a request, and beneath its TLS.
func connOf(r *http.Request) net.Conn { return r.Context().Value(connKey{}).(net.Conn) }

const (
	// minProgress is how much of a body must arrive within each span of patience.
	minProgress = 1 << 10
	// linger is how long a refused client may go on sending.
	linger = 5 * time.Second
)

// pacedBody is a request's body, held to a size and to a least speed. Only time spent waiting for the client counts.
type pacedBody struct {
	io.ReadCloser
	conn     net.Conn
	patience time.Duration
	limit    int64

	read, goal int64
	waited     time.Duration
	err        error
}

func (s *server) paceBody(r *http.Request) *pacedBody {
	body := &pacedBody{ReadCloser: r.Body, conn: connOf(r), patience: s.Config.ClientTimeout, limit: s.Config.MaxRequestBytes, goal: minProgress}
	// This one bounds net/http's own reading of a body that the handler ignores.
	_ = body.conn.SetReadDeadline(time.Now().Add(body.patience))
	return body
}

func (b *pacedBody) Read(p []byte) (n int, err error) {
	// After the body, net/http reads on to notice a disconnect. A deadline set then would cancel the request.
	if b.err != nil {
		return 0, b.err
	}
	start := time.Now()
	_ = b.conn.SetReadDeadline(start.Add(b.patience - b.waited)) // on a closed connection the read fails too
	n, b.err = b.ReadCloser.Read(p)
	b.waited += time.Since(start)
	if b.read += int64(n); b.read >= b.goal {
		b.goal, b.waited = b.read+minProgress, 0
	}
	if b.read > b.limit {
		n, b.err = 0, &http.MaxBytesError{Limit: b.limit}
	}
	return n, b.err
}

// unfinished reports whether the client may have much of the body still to send.
func (b *pacedBody) unfinished(r *http.Request) bool {
	return b != nil && !errors.Is(b.err, io.EOF) && (r.ContentLength < 0 || r.ContentLength-b.read > 64<<10)
}

// discard reads on after a refusal, because many clients look at the reply only when they have sent everything,
// and would otherwise see nothing but a reset.
func (b *pacedBody) discard() {
	if !errors.Is(b.err, os.ErrDeadlineExceeded) {
		_ = b.conn.SetReadDeadline(time.Now().Add(min(linger, b.patience)))
		_, _ = io.Copy(io.Discard, b.ReadCloser)
	}
}
