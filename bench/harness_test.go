//go:build bench

// Package bench times sandboxd beside its peers, and prints one table. `make bench` runs it.
//
// A wrong output fails the run; a missed target does not. With -short there are too few samples for
// the figures to mean anything.
package bench

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(bareServerVariable); dir != "" {
		serveBare(dir, os.Args[1])
	}
	m.Run()
	printReport()
}

// work is done once for each sample, and returns its output. Loops that run at once each have a number.
type work func(loop int) (string, error)

// side is sandboxd's or a peer's way to do a row's work. Only run is timed.
type side struct {
	name   string
	before func() error
	run    work
	// after, if set, fetches the output to be checked.
	after func() (string, error)
}

// row is one comparison.
type row struct {
	section    section
	work       string
	ours, peer side
	want       string
	target     target
	samples    int
	// pause comes before each sample, on both sides.
	pause time.Duration
	// loops, if set, is how many callers run at once; the ratio is then of runs a second.
	loops int
}

const (
	// The sides take turns, so that a drift of the machine meets both.
	turns = 3
	// settle keeps one side's deferred clean-up out of the other's turn.
	settle = 100 * time.Millisecond
)

// compare times both sides of a row, and adds it to the report.
func compare(t *testing.T, r row) (ours, peer timing) {
	t.Helper()
	rounds, each := turns, (r.samples+turns-1)/turns
	if r.samples > turns { // a row of fewer samples is too slow for a first call to stand out
		r.turn(t, r.ours, 2, &timing{})
		r.turn(t, r.peer, 2, &timing{})
	}
	if testing.Short() {
		rounds, each = 1, min(each, 3)
	}
	for range rounds {
		r.turn(t, r.ours, each, &ours)
		r.turn(t, r.peer, each, &peer)
	}
	r.report(ours, peer)
	return ours, peer
}

// turn adds n samples of each loop to sum.
func (r row) turn(t *testing.T, s side, n int, sum *timing) {
	t.Helper()
	loops := max(r.loops, 1)
	times, errs := make([][]time.Duration, loops), make([]error, loops)
	time.Sleep(settle - r.pause) // the first sample's pause makes up the rest
	start := time.Now()
	var group sync.WaitGroup
	for loop := range loops {
		group.Go(func() {
			for i := 0; i < n && errs[loop] == nil; i++ {
				var took time.Duration
				took, errs[loop] = r.sample(s, loop)
				times[loop] = append(times[loop], took)
			}
		})
	}
	group.Wait()
	sum.elapsed += time.Since(start)
	sum.samples = append(sum.samples, slices.Concat(times...)...)
	if err := errors.Join(errs...); err != nil {
		t.Fatalf("%s, by %s: %v", r.work, cmp.Or(s.name, "sandboxd"), err)
	}
}

func (r row) sample(s side, loop int) (time.Duration, error) {
	if s.before != nil {
		if err := s.before(); err != nil {
			return 0, err
		}
	}
	time.Sleep(r.pause)
	start := time.Now()
	got, err := s.run(loop)
	took := time.Since(start)
	if err == nil && s.after != nil {
		got, err = s.after()
	}
	if err == nil && got != r.want {
		err = fmt.Errorf("got %d bytes, %.300q; want %d, %.300q", len(got), got, len(r.want), r.want)
	}
	return took, err
}

// expect does a piece of set-up, whose output is checked like a sample's.
func expect(t *testing.T, s side, want string) {
	t.Helper()
	_, err := row{want: want}.sample(s, 0)
	must(t, err)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// timing is one side's samples.
type timing struct {
	samples []time.Duration
	elapsed time.Duration
}

// percentile is by nearest rank, so p99 of under 100 samples is the slowest.
func (t timing) percentile(p int) time.Duration {
	return slices.Sorted(slices.Values(t.samples))[(len(t.samples)*p+99)/100-1]
}

func (t timing) rate() float64 { return float64(len(t.samples)) / t.elapsed.Seconds() }
