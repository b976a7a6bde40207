package imagefs

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/term"
)

const (
	barWidth     = 24
	barInterval  = 100 * time.Millisecond
	lineInterval = 10 * time.Second
	clearLine    = "\r\x1b[K"
)

// progress counts the bytes written to it, and shows how far an image has come. It draws its own
// bar, as the libraries for that build tables at every start of the program, a sandbox's too.
type progress struct {
	out        io.Writer
	verb, name string
	// columns is the terminal's width, or 0 if out is not one.
	columns int

	mu             sync.Mutex
	done, total    int64
	started, shown time.Time
}

func newProgress(out io.Writer, verb, name string) *progress {
	if out == nil {
		out = io.Discard
	}
	p := &progress{out: out, verb: verb, name: name}
	if file, ok := out.(*os.File); ok && os.Getenv("TERM") != "dumb" {
		if columns, _, err := term.GetSize(int(file.Fd())); err == nil {
			if p.columns = columns; columns == 0 {
				p.columns = 80
			}
		}
	}
	return p
}

func (p *progress) start(total int64) {
	p.total, p.started = total, time.Now()
	p.printf("%s %s (%s)\n", p.verb, p.name, humanSize(total))
	if p.shown = p.started; p.columns > 0 {
		p.show()
	}
}

func (p *progress) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done += int64(len(data))
	if since := time.Since(p.shown); since >= lineInterval || since >= barInterval && p.columns > 0 {
		p.shown = time.Now()
		p.show()
	}
	return len(data), nil
}

func (p *progress) show() {
	share := float64(p.done) / float64(max(p.total, p.done, 1))
	text := fmt.Sprintf("%3.0f%% %s of %s", 100*share, humanSize(p.done), humanSize(p.total))
	if p.columns == 0 {
		p.printf("%s\n", text)
		return
	}
	text = fmt.Sprintf("[%-*s] %s", barWidth, strings.Repeat("=", int(share*barWidth)), text)
	// A line that wraps cannot be drawn over.
	p.printf("%s%.*s", clearLine, p.columns-1, text)
}

func (p *progress) finish(err error) {
	if p.columns > 0 {
		p.printf(clearLine)
	}
	if err == nil {
		p.printf("Unpacked %s in %.1fs\n", p.name, time.Since(p.started).Seconds())
	}
}

// printf drops errors: a pull does not fail because nobody is watching.
func (p *progress) printf(format string, args ...any) { _, _ = fmt.Fprintf(p.out, format, args...) }

func humanSize(n int64) string { return units.HumanSizeWithPrecision(float64(n), 3) }
