package hub_test

import (
	"log/slog"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/hub"
	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/protocol"
)

// A full store answers reads and refuses writes, so no renewal is recorded although the hub is in contact.
func TestStoreThatRefusesWritesLosesNoResult(t *testing.T) {
	t.Parallel()
	const lease = 3 * time.Second
	embedded, js := openStore(t, t.TempDir())
	opts := hub.Defaults()
	opts.APIKey, opts.RunnerToken, opts.Lease, opts.Log = hubtest.APIKey, hubtest.RunnerToken, lease, slog.New(slog.DiscardHandler)
	h, err := hub.Open(t.Context(), embedded.Conn, opts)
	hubtest.Must(t, err)
	defer h.Close()
	r := rigAround(t, httptest.NewServer(h.Handler()), h.Close)
	limitRecords := func(size int32) {
		stream, err := js.Stream(t.Context(), "SANDBOXHUB_TASKS")
		hubtest.Must(t, err)
		config := stream.CachedInfo().Config
		config.MaxMsgSize = size
		_, err = js.UpdateStream(t.Context(), config)
		hubtest.Must(t, err)
	}

	id := r.Submit(task("x"))
	held := r.begin()
	limitRecords(1)
	time.Sleep(lease)
	r.step(503, held, "finish", success)
	limitRecords(-1)
	equal(t, "status", r.State(id).Status, protocol.Running)
	r.step(204, held, "finish", success)
	equal(t, "status", r.State(id).Status, protocol.Success)
}

func TestBadNATSAddressIsNotRepeated(t *testing.T) {
	t.Parallel()
	_, err := hub.Connect("nats://hub:s3cret%@127.0.0.1:1", slog.New(slog.DiscardHandler))
	if err == nil || strings.Contains(err.Error(), "s3cret") || !strings.Contains(err.Error(), "percent-encoded") {
		t.Errorf("error = %v", err)
	}
}
