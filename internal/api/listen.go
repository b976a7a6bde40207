package api

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"syscall"
)

// listen opens the configured address. It speaks HTTP/1.1 only, where a connection is one client's one request,
// so that stalls can be judged by the connection.
func (s *server) listen() (net.Listener, error) {
	tlsConfig, err := loadTLS(s.Config.TLSCert, s.Config.TLSKey)
	if err != nil {
		return nil, err
	}
	var listener net.Listener
	path, isUnix := strings.CutPrefix(s.Config.Addr, "unix:")
	if isUnix {
		listener, err = listenUnix(strings.TrimPrefix(path, "//"))
	} else {
		listener, err = s.listenTCP()
	}
	if err != nil {
		return nil, fmt.Errorf("addr %s: %w", s.Config.Addr, err)
	}
	addr := listener.Addr().String()
	if isUnix {
		addr = "unix:" + addr
	}
	s.Log.Info("listening", "addr", addr, "tls", tlsConfig != nil)

	listener = pacedListener{listener, s.Config.ClientTimeout}
	if tlsConfig != nil {
		listener = tls.NewListener(listener, tlsConfig)
	}
	return listener, nil
}

func (s *server) listenTCP() (net.Listener, error) {
	addr, err := net.ResolveTCPAddr("tcp", s.Config.Addr)
	if err != nil {
		return nil, fmt.Errorf("%w (write HOST:PORT, :PORT or unix:PATH)", err)
	}
	if s.key.generated && !addr.IP.IsLoopback() {
		s.Log.Warn("serving loopback only; set RUNBOX_API_KEY to serve other hosts")
		addr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: addr.Port}
	}
	return net.ListenTCP("tcp", addr)
}

func listenUnix(path string) (net.Listener, error) {
	if path == "" || path[0] == '@' {
		return nil, errors.New("a Unix socket needs a path")
	}
	if abandoned(path) {
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o660); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// abandoned reports whether path is a socket that a killed server left behind.
func abandoned(path string) bool {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return false
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

func loadTLS(certFile, keyFile string) (*tls.Config, error) {
	if certFile == "" && keyFile == "" {
		return nil, nil
	}
	if certFile == "" || keyFile == "" {
		return nil, errors.New("tls_cert and tls_key go together: set both or neither")
	}
	certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		return nil, fmt.Errorf("tls_cert and tls_key: %w", err)
	}
	return &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}}, nil
}
