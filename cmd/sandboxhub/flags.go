package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/hub"
	"github.com/sandboxd/sandboxd/internal/version"
)

type settings struct {
	hub.Options
	addr, dataDir   string
	nats, natsCreds string
	tlsCert, tlsKey string
	logFormat       string
}

func command() *cli.Command {
	s := &settings{Options: hub.Defaults(), addr: "127.0.0.1:8098", logFormat: "text"}
	return &cli.Command{
		Name:  "sandboxhub",
		Usage: "queue tasks for `sandboxd poll`",
		Description: "SANDBOXHUB_API_KEY is the bearer token of those who submit tasks, and\n" +
			"SANDBOXHUB_RUNNER_TOKEN that of pollers. Both must be set.",
		Version:         version.Version,
		HideHelpCommand: true,
		Flags:           s.flags(),
		OnUsageError: func(_ context.Context, _ *cli.Command, err error, _ bool) error {
			return fmt.Errorf("%w: see `sandboxhub --help`", err)
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			if cmd.Args().Present() {
				return fmt.Errorf("unexpected argument %q: see `sandboxhub --help`", cmd.Args().First())
			}
			if err := s.complete(); err != nil {
				return err
			}
			return run(ctx, s)
		},
	}
}

func (s *settings) flags() []cli.Flag {
	return []cli.Flag{
		textFlag("addr", &s.addr, "listen on `HOST:PORT`"),
		textFlag("data-dir", &s.dataDir, "keep the queue in `DIR`, with an embedded NATS server"),
		textFlag("nats", &s.nats, "keep the queue in the NATS servers at `URL,URL`"),
		textFlag("nats-creds", &s.natsCreds, "log in to NATS with this credentials `FILE`"),
		&cli.IntFlag{Name: "replicas", Destination: &s.Replicas, Sources: variable("replicas"),
			DefaultText: "3 on a cluster", Usage: "keep `N` copies of everything"},
		textFlag("tls-cert", &s.tlsCert, "serve HTTPS with the certificate in `FILE`"),
		textFlag("tls-key", &s.tlsKey, "the `FILE` with that certificate's key"),
		timeFlag("lease", &s.Lease, "take a task from a poller that is silent for this `TIME`"),
		timeFlag("queue-timeout", &s.QueueTimeout, "fail a task that no poller takes in this `TIME`"),
		timeFlag("retention", &s.Retention, "keep a task, its log and its artifact for this `TIME` after it ends"),
		&cli.Int64Flag{Name: "max-queued", Value: s.MaxQueued, Destination: &s.MaxQueued, Sources: variable("max-queued"),
			Usage: "refuse tasks while `N` are pending or running"},
		sizeFlag("max-log-bytes", &s.MaxLogBytes, "the `SIZE` of the largest log"),
		sizeFlag("max-artifact-bytes", &s.MaxArtifactBytes, "the `SIZE` of the largest artifact"),
		textFlag("log-format", &s.logFormat, "write the hub's own log as `text|json`"),
	}
}

// complete adds what is no flag, and checks the whole. Secrets are no flags because any user can read those.
func (s *settings) complete() error {
	s.APIKey = strings.TrimSpace(os.Getenv("SANDBOXHUB_API_KEY"))
	s.RunnerToken = strings.TrimSpace(os.Getenv("SANDBOXHUB_RUNNER_TOKEN"))
	s.Version = version.Version
	switch strings.ToLower(s.logFormat) {
	case "text":
		s.Log = slog.New(slog.NewTextHandler(os.Stderr, nil))
	case "json":
		s.Log = slog.New(slog.NewJSONHandler(os.Stderr, nil))
	default:
		return fmt.Errorf("--log-format must be text or json, not %q", s.logFormat)
	}
	switch {
	case (s.dataDir == "") == (s.nats == ""):
		return errors.New("say where the queue is kept: either --data-dir DIR or --nats URL")
	case s.nats == "" && (s.Replicas > 1 || s.natsCreds != ""):
		return errors.New("--replicas and --nats-creds need --nats")
	case (s.tlsCert == "") != (s.tlsKey == ""):
		return errors.New("--tls-cert and --tls-key go together")
	case s.addr == "":
		return errors.New("--addr is empty")
	}
	return s.Validate()
}

// unsetEmptyVariables makes "NAME=" mean the default, as it does for sandboxd.
func unsetEmptyVariables() {
	for _, entry := range os.Environ() {
		if name, value, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "SANDBOXHUB_") && strings.TrimSpace(value) == "" {
			_ = os.Unsetenv(name) // it cannot fail on Linux
		}
	}
}

func variable(flag string) cli.ValueSourceChain {
	return cli.EnvVars("SANDBOXHUB_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_")))
}

func textFlag(name string, field *string, usage string) cli.Flag {
	return &cli.StringFlag{Name: name, Usage: usage, Value: *field, Destination: field, Sources: variable(name), Config: cli.StringConfig{TrimSpace: true}}
}

func timeFlag(name string, field *time.Duration, usage string) cli.Flag {
	return parsedFlag(name, field, config.ParseTimeout, field.String(), usage)
}

func sizeFlag(name string, field *int64, usage string) cli.Flag {
	return parsedFlag(name, field, config.ParseSize, units.BytesSize(float64(*field)), usage)
}

// parsedFlag reads its value as sandboxd's settings are read.
func parsedFlag[T any](name string, field *T, parse func(string) (T, error), defaultText, usage string) cli.Flag {
	return &cli.StringFlag{Name: name, Usage: usage, DefaultText: defaultText, Sources: variable(name),
		Action: func(_ context.Context, _ *cli.Command, text string) (err error) {
			if *field, err = parse(text); err != nil {
				return fmt.Errorf("--%s %q: %w", name, text, err)
			}
			return nil
		}}
}
