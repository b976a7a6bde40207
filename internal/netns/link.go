// Package netns gives a sandbox a network that carries DNS and TCP, under an egress policy.
//
// An unprivileged user cannot attach a veth to the host. So its far end lies in a
// gateway namespace, one for each sandbox and joined to nothing else, where the
// supervisor accepts every connection and dials from the host's network. No packet
// of a sandbox's reaches the host's network or another sandbox.
package netns

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/sandboxd/sandboxd/internal/egress"
)

// ResolvConf is the /etc/resolv.conf of a sandbox that has a Link.
const ResolvConf = "nameserver " + gatewayIP + "\noptions timeout:10 attempts:2\n"

const maxRefusals = 16

// Options describe one sandbox's network.
type Options struct {
	Policy         *egress.Policy
	MaxConnections int  // open at once
	Install        bool // whether mirrors' credentials are added
}

// A Link is one sandbox's network.
type Link struct {
	opts    Options
	gateway gateway
	front   *egress.Front
	names   names
	cancel  context.CancelFunc
	tasks   sync.WaitGroup
	closed  sync.Once

	mu       sync.Mutex
	refusals []string
}

// Attach gives a network to the namespace of process pid, which must hold only loopback.
func Attach(pid int, opts Options) (*Link, error) {
	if opts.Policy == nil || opts.MaxConnections <= 0 {
		return nil, errors.New("a sandbox's network needs a policy and a positive max_connections")
	}
	l := &Link{opts: opts}
	if err := onSpareThread(func() error { return l.gateway.build(pid) }); err != nil {
		return nil, errors.Join(fmt.Errorf("set up the sandbox's network: %w", err), l.gateway.close())
	}
	l.front = opts.Policy.NewFront(opts.Install, l.record)
	var ctx context.Context
	ctx, l.cancel = context.WithCancel(context.Background())
	l.tasks.Go(func() { l.acceptConnections(ctx) })
	l.tasks.Go(func() { l.serveUDP(ctx) })
	return l, nil
}

// Close resets all connections. The kernel then removes the gateway and the veth
// in the background, as nothing holds them any more.
func (l *Link) Close() (err error) {
	l.closed.Do(func() {
		l.cancel()
		err = l.gateway.close()
		l.tasks.Wait()
		l.front.Close()
	})
	return err
}

// Refusals returns the first few distinct refusals since the last call. Each names
// the host and the setting that would permit it.
func (l *Link) Refusals() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	refusals := l.refusals
	l.refusals = nil
	return refusals
}

// record keeps err if it is a refusal. It is called before the sandbox is told,
// so that a job which fails at once finds its refusal.
func (l *Link) record(err error) {
	refusal, ok := errors.AsType[*egress.RefusedError](err)
	if !ok {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if text := refusal.Error(); len(l.refusals) < maxRefusals && !slices.Contains(l.refusals, text) {
		l.refusals = append(l.refusals, text)
	}
}
