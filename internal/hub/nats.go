package hub

import (
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"golang.org/x/sys/unix"
)

// Connect joins NATS at urls, which are parted by commas. It reconnects for as long as it takes.
func Connect(urls string, log *slog.Logger, extra ...nats.Option) (*nats.Conn, error) {
	conn, err := nats.Connect(urls, append(extra,
		nats.Name("sandboxhub"),
		nats.MaxReconnects(-1),
		nats.ReconnectWait(250*time.Millisecond),
		nats.PingInterval(5*time.Second),
		// Without a buffer, a write during an outage fails at once and is not applied long afterwards.
		nats.ReconnectBufSize(-1),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				log.Warn("lost the connection to NATS", "error", err)
			}
		}),
		nats.ReconnectHandler(func(c *nats.Conn) { log.Info("reconnected to NATS", "url", c.ConnectedUrlRedacted()) }),
	)...)
	if malformed := new(url.Error); errors.As(err, &malformed) { // its text would repeat the password
		return nil, errors.New("connect to NATS: want URLs such as nats://HOST:4222, with special characters in a password percent-encoded")
	}
	if err != nil {
		return nil, fmt.Errorf("connect to NATS: %w", err)
	}
	return conn, nil
}

// Embedded is a NATS server inside this process. It has no port, and syncs each write before it answers.
type Embedded struct {
	Conn   *nats.Conn
	server *server.Server
	lock   *os.File
}

// Embed starts a server that keeps its data in dir.
func Embed(dir string, log *slog.Logger) (*Embedded, error) {
	srv, err := server.NewServer(&server.Options{JetStream: true, StoreDir: dir, SyncAlways: true, DontListen: true, NoSigs: true})
	if err != nil {
		return nil, fmt.Errorf("set up NATS: %w", err)
	}
	lock, err := lockDir(dir)
	if err != nil {
		return nil, err
	}
	e := &Embedded{server: srv, lock: lock}
	srv.SetLogger(serverLog{log}, false, false)
	// With no port to open, Start returns once the store is recovered, or has failed.
	srv.Start()
	if !srv.JetStreamEnabled() {
		return nil, errors.Join(fmt.Errorf("NATS cannot use %s: see the lines above", dir), e.Close())
	}
	if e.Conn, err = Connect("", log, nats.InProcessServer(srv)); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// Close stops the server and frees the directory.
func (e *Embedded) Close() error {
	e.Conn.Close()
	e.server.Shutdown()
	e.server.WaitForShutdown()
	return e.lock.Close()
}

// lockDir keeps a second server out: NATS itself would let two write the same files.
func lockDir(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("make the data directory: %w", err)
	}
	lock, err := os.OpenFile(filepath.Join(dir, "lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open the data directory: %w", err)
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, errors.Join(fmt.Errorf("another hub uses %s (hubs share a queue through --nats): %w", dir, err), lock.Close())
	}
	return lock, nil
}

// serverLog passes on what the embedded server has to complain of.
type serverLog struct{ log *slog.Logger }

func (l serverLog) Noticef(string, ...any)         {}
func (l serverLog) Debugf(string, ...any)          {}
func (l serverLog) Tracef(string, ...any)          {}
func (l serverLog) Warnf(format string, v ...any)  { l.log.Warn("NATS: " + fmt.Sprintf(format, v...)) }
func (l serverLog) Errorf(format string, v ...any) { l.log.Error("NATS: " + fmt.Sprintf(format, v...)) }
func (l serverLog) Fatalf(format string, v ...any) { l.Errorf(format, v...) }
