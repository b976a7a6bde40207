package api

import (
	"encoding/json"
	"net/http/httptest"
	"strings"
	"testing"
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
