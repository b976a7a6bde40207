// Sandboxhub is a task queue for `sandboxd poll`, on NATS JetStream.
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandboxd/sandboxd/internal/hub"
)

const shutdownTimeout = 10 * time.Second

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	unsetEmptyVariables()
	err := command().Run(ctx, os.Args)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "sandboxhub:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, s *settings) (err error) {
	listener, err := listen(ctx, s)
	if err != nil {
		return err
	}
	defer listener.Close()
	conn, disconnect, err := connect(s)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, disconnect()) }()
	h, err := hub.Open(ctx, conn, s.Options)
	if err != nil {
		return err
	}

	server := &http.Server{
		Handler:           h.Handler(),
		ReadHeaderTimeout: 30 * time.Second,
		IdleTimeout:       2 * time.Minute,
		ErrorLog:          slog.NewLogLogger(s.Log.Handler(), slog.LevelWarn),
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	s.Log.Info("listening", "addr", listener.Addr().String(), "version", s.Version)
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	h.Close()
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	if server.Shutdown(grace) != nil {
		err = errors.Join(err, server.Close())
	}
	return err
}

func listen(ctx context.Context, s *settings) (net.Listener, error) {
	var certificates []tls.Certificate
	if s.tlsCert != "" {
		certificate, err := tls.LoadX509KeyPair(s.tlsCert, s.tlsKey)
		if err != nil {
			return nil, fmt.Errorf("load --tls-cert and --tls-key: %w", err)
		}
		certificates = append(certificates, certificate)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", s.addr)
	if err != nil || certificates == nil {
		return listener, err
	}
	return tls.NewListener(listener, &tls.Config{Certificates: certificates, MinVersion: tls.VersionTLS12}), nil
}

func connect(s *settings) (conn *nats.Conn, disconnect func() error, err error) {
	if s.nats == "" {
		embedded, err := hub.Embed(s.dataDir, s.Log)
		if err != nil {
			return nil, nil, err
		}
		return embedded.Conn, embedded.Close, nil
	}
	var options []nats.Option
	if s.natsCreds != "" {
		options = append(options, nats.UserCredentials(s.natsCreds))
	}
	conn, err = hub.Connect(s.nats, s.Log, options...)
	return conn, func() error { conn.Close(); return nil }, err
}
