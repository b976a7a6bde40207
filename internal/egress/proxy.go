package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpproxy"
	socks "golang.org/x/net/proxy"
)

const (
	httpPort       = 80
	maxHeaderBytes = 64 << 10
)

// proxies are the operator's: HTTP_PROXY for port 80 if set, and HTTPS_PROXY for all else.
type proxies struct {
	forURL func(*url.URL) (*url.URL, error)
}

func proxiesFromEnvironment() (proxies, error) {
	env := httpproxy.FromEnvironment()
	config := httpproxy.Config{NoProxy: env.NoProxy}
	var err error
	if config.HTTPSProxy, err = checkProxy("HTTPS_PROXY", env.HTTPSProxy); err != nil {
		return proxies{}, err
	}
	if config.HTTPProxy, err = checkProxy("HTTP_PROXY", cmp.Or(env.HTTPProxy, env.HTTPSProxy)); err != nil {
		return proxies{}, err
	}
	return proxies{config.ProxyFunc()}, nil
}

// checkProxy is needed because httpproxy ignores a bad value, and so goes around the proxy.
func checkProxy(variable, value string) (string, error) {
	if value = strings.TrimSpace(value); value == "" {
		return "", nil
	}
	if !strings.Contains(value, "://") {
		value = "http://" + value
	}
	u, err := url.Parse(value)
	if err != nil || u.Hostname() == "" || defaultPort(u.Scheme) == "" || strings.Trim(u.RequestURI()+u.Fragment, "/") != "" {
		return "", fmt.Errorf("%s: want an http, https or socks5 URL such as http://proxy.example.com:3128, with any password percent-encoded", variable)
	}
	u.Host = net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPort(u.Scheme)))
	return u.String(), nil
}

func defaultPort(scheme string) string {
	switch scheme {
	case "http":
		return "80"
	case "https":
		return "443"
	case "socks5", "socks5h":
		return "1080"
	}
	return ""
}

// choose returns the proxy for a host, or nil to go direct.
func (p proxies) choose(h host, port uint16) *url.URL {
	target := url.URL{Scheme: "https", Host: h.withPort(port)}
	if port == httpPort {
		target.Scheme = "http"
	}
	proxy, _ := p.forURL(&target) // it fails only under CGI, which the config leaves off
	return proxy
}

// tunnel connects to address through proxy. Errors call the destination shown.
func tunnel(ctx context.Context, proxy *url.URL, address, shown string) (net.Conn, error) {
	conn, err := dialProxy(ctx, proxy)
	if err != nil {
		return nil, &RefusedError{shown, "the proxy in HTTPS_PROXY is unreachable: " + err.Error()}
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if strings.HasPrefix(proxy.Scheme, "socks") {
		err = askSOCKS(conn, proxy, address)
	} else {
		err = askHTTP(conn, proxy, address)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
		return nil, &RefusedError{shown, "the proxy in HTTPS_PROXY did not connect: " + strings.ReplaceAll(err.Error(), address, shown)}
	}
	return conn, nil
}

func dialProxy(ctx context.Context, proxy *url.URL) (net.Conn, error) {
	if proxy.Scheme == "https" {
		return new(tls.Dialer).DialContext(ctx, "tcp", proxy.Host)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", proxy.Host)
}

func askHTTP(conn net.Conn, proxy *url.URL, address string) error {
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	if proxy.User != nil {
		req.Header.Set("Proxy-Authorization", basicAuth(proxy.User))
	}
	if err := req.Write(conn); err != nil {
		return err
	}
	resp, err := http.ReadResponse(bufio.NewReader(byteAtATime{io.LimitReader(conn, maxHeaderBytes)}), req)
	if err != nil {
		return err
	}
	switch code := resp.StatusCode; {
	case code/100 == 2:
		return nil
	case code == http.StatusForbidden:
		return fmt.Errorf("%s (a proxy that filters by name is given the names in egress_allow)", statusLine(code))
	default:
		return fmt.Errorf("it answered %s", statusLine(code))
	}
}

// byteAtATime keeps a buffer from swallowing the greeting of a server that speaks first.
type byteAtATime struct{ r io.Reader }

func (b byteAtATime) Read(p []byte) (int, error) { return b.r.Read(p[:min(len(p), 1)]) }

func askSOCKS(conn net.Conn, proxy *url.URL, address string) error {
	dialer, err := socks.FromURL(proxy, dialled{conn})
	if err == nil {
		_, err = dialer.Dial("tcp", address)
	}
	return err
}

// dialled lends the SOCKS client our connection, which unlike its wrapper can half-close.
type dialled struct{ conn net.Conn }

func (d dialled) Dial(_, _ string) (net.Conn, error) { return d.conn, nil }

func basicAuth(user *url.Userinfo) string {
	password, _ := user.Password()
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password))
}

func statusLine(code int) string { return fmt.Sprintf("%d %s", code, http.StatusText(code)) }
