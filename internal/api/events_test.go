package api

import (
	"encoding/json"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/labstack/echo/v4"
	"pgregory.net/rapid"
)

func TestTextEventsAddUpHoweverTheOutputIsCut(t *testing.T) {
	piece := rapid.SampledFrom([]string{"a", "\n\n", "\r", "é", "文", "😀", "\xff", "\xf0\x9f", "\x80", "\xe6"})
	rapid.Check(t, func(t *rapid.T) {
		output := strings.Join(rapid.SliceOf(piece).Draw(t, "output"), "")
		recorder := httptest.NewRecorder()
		stream := &eventStream{response: echo.NewResponse(recorder, nil), patience: time.Hour}
		events := &textEvents{stream: stream, name: "stdout"}
		for rest := []byte(output); len(rest) > 0; {
			n, _ := events.Write(rest[:rapid.IntRange(1, min(5, len(rest))).Draw(t, "cut")])
			rest = rest[n:]
		}
		events.flush()

		var got strings.Builder
		for _, event := range strings.Split(recorder.Body.String(), "event: stdout\ndata: ")[1:] {
			var data struct{ Text string }
			if err := json.Unmarshal([]byte(event), &data); err != nil {
				t.Fatalf("%q: %v", event, err)
			}
			got.WriteString(data.Text)
		}
		if want := string([]rune(output)); got.String() != want {
			t.Fatalf("got %q, want %q", got.String(), want)
		}
	})
}

// slowClient takes every event in the end, so it never counts as stalled.
type slowClient struct{ *httptest.ResponseRecorder }

func (slowClient) Flush() { time.Sleep(10 * time.Millisecond) }

func TestASlowReadersDelaysAddUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hungUp atomic.Bool
		stream := &eventStream{
			response: echo.NewResponse(slowClient{httptest.NewRecorder()}, nil),
			patience: 55 * time.Millisecond, hangUp: func() { hungUp.Store(true) },
		}
		for sent := 1; sent <= 6; sent++ {
			time.Sleep(time.Hour) // the program's own silence is not the reader's fault
			if stream.send("stdout", sent); hungUp.Load() != (sent == 6) {
				t.Fatalf("after %d events, hung up: %t", sent, hungUp.Load())
			}
		}
	})
}
